name: HuggingFaceTB/SmolLM2-135M-Instruct # a Hub name or a folder
dtype: auto # float32 on a CPU, bfloat16 on a GPU; or float16
quant: null # int8, int4 or fp8: the weights of the layers; w8a8: their inputs too, in fp8
tokenizer: null # a Hub name or a folder, if not the model's own
images: null # for CogVLM: a safetensors file of image features
device_map: null # auto shards the model over all GPUs
chat_template_kwargs: null # the chat template's variables, such as {enable_thinking:false}
