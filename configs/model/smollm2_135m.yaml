name: HuggingFaceTB/SmolLM2-135M-Instruct # a Hub name or a folder
dtype: auto # float32 on a CPU, bfloat16 on a GPU; or float16
