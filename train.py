"""Train a head: python train.py drafter=redrafter"""

from drafthead.commands.train import main

if __name__ == "__main__":
    main()
