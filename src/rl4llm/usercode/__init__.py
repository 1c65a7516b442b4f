"""Users' code, whatever it computes.

`loading` and `neighbours` load it, with `stubs` for what it imports and never calls. `calling` binds its
arguments and words its errors. `holders` finds all that it can change; from that, `chance` notices its random
draws, `state` copies its state and `saving` stores it. `dependencies` says what a result was computed from.
"""
