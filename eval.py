"""Measure a head: python eval.py head=DIR"""

from drafthead.commands.eval import main

if __name__ == "__main__":
    main()
