name: null # the model that the head was made for
dtype: auto
