"""Each step's tree, and why the step ended."""
