kind: local # files in output_dir, and nothing else
