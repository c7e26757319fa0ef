"""Networks with their scales, bases and rollouts: pure functions from inputs to solutions.

A backbone works in encoded values, which are of order one, and in the precision of its inputs. It
takes `channels` (B, channels, *grid), of which the first are the initial fields; `numbers`
(B, numbers), which are the scalar parameters and then any histories' values at their knots; and
`times` (T,) in [0, 1].
"""
