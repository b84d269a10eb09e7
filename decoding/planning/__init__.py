"""`tree=auto`: choosing a call's tree from its expected cost and acceptance."""
