# Your conversations. Without a path, the base model writes its own.
path: null # a file, a folder or a Hub data set
split: null # of a Hub data set, or a word in the paths of a folder's files
subset: null # likewise
columns: null # [prompt column, answer column], where they are not recognised
encoding: null # of a text file that is not Unicode, such as cp1254
skip_broken: false # skip and count a record that cannot be read, instead of stopping
limit: null # read only this many conversations
regenerate: true # the base model writes the answers again; false keeps them

# Self-written conversations
conversations: ${by_device:160,null} # null follows the model's size; see docs/training.md
mix: # the share of each kind of first message
  free: 0.2
  writing: 0.17
  knowledge: 0.2
  code: 0.12
  math: 0.15
  summary: ${by_device:0,0.06}
  reading: ${by_device:0,0.05}
  translation: ${by_device:0,0.05}
sampled: ${by_device:0,0.3} # the share answered at temperature 0.9; the rest are greedy
follow_ups: ${by_device:0,0.1} # the share of the greedy ones that gets a second turn
prompt_tokens: ${by_device:24,110} # the most that the model writes of a user's message
document_tokens: 1280 # the most text to summarize or read

answer_tokens: ${by_device:128,320} # the most that the model writes of an answer
reasoning_tokens: ${by_device:2048,4096} # added to answer_tokens for an answer that reasons
# chat_template_kwargs that each get an equal share of the conversations, such as
# [{enable_thinking:true},{enable_thinking:false}]; null is model.chat_template_kwargs alone
thinking_modes: null
max_length: null # of a prompt with its answer; null is 2048, plus reasoning_tokens if it reasons
batch_size: null # texts written at once; null is what the memory holds
seed: 0 # of the text that the model writes
cache_dir: outputs/cache # for the tokens
