path: null # a file, a folder or a Hub data set; null is the built-in prompts
split: null # of a Hub data set, or a word in the paths of a folder's files
subset: null # likewise
columns: null # [prompt column, answer column], where they are not recognised
encoding: null # of a text file that is not Unicode, such as cp1254
category: null # only the prompts of this one, such as math_reasoning
limit: null # only the first so many prompts
built_in_limit: ${by_device:12,null} # the limit of the 60 built-in prompts, if limit is null
turns: 1 # how many turns of a conversation are asked: user messages, and results of tool calls
instruction: false # true adds usual_instruction; or a text of your own around {prompt}
usual_instruction: null # what papers put around this benchmark's questions
batch_size: 1 # prompts decoded together
share_baseline: true # in a sweep, time plain decoding once for all the heads and trees

# transformers is slow, and its speed hardly depends on the prompt, so it runs on a sample,
# and only at a batch size of 1.
transformers_prompts: 1 # of each task group; 0 leaves it out
transformers_tokens: ${by_device:32,64}
