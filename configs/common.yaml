# What the commands share. `${by_device:a,b}` is a on a CPU and b on a GPU.
device: auto # cpu, cuda or cuda:N
seed: 0
output_dir: null # a new folder under outputs/

# The commands write their own files. Any other dir here takes the place of a null output_dir.
hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: outputs
    subdir: .
  help:
    template: |
      Settings are key=value pairs. These groups take one of their names, as in tree=beam:

      $APP_CONFIG_GROUPS
      The settings and their defaults; by_device gives a CPU's, then a GPU's:

      $CONFIG
