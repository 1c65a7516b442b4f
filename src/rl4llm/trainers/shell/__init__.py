"""Reading a launch script for the commands that it would run. Nothing in it is ever executed.

`syntax` parses the text. `commands` follows it, down both sides of any test that only a run would settle,
with a `state.State` for each way through. `expansion` and `arithmetic` work out its words.

tree-sitter-bash is not used, as it misreads common words with no error: it cuts `a=$x/$y/z` in two, and takes
`${n:-$((1+2))}` for a command.
"""
