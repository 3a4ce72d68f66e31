"""Each module holds ranks' accounts against one kind of expectation, and returns what is wrong as lines of text."""
