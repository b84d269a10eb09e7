"""The ops of the drafters, of lookup, and of growing a tree from their candidates."""
