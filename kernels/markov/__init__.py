"""The Markov head, which picks a block's tokens one after another. docs/head.md has the method."""
