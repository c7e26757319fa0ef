"""Defect correction: solving for the error that a network's residuals drive.

For residuals R and a network u, the error e solves R(u + e) = 0. It is found by Newton's method and
least-squares collocation on B-splines. That needs only the linearised rows, so it serves any order,
waves and systems. An answer that is a fifth wrong is still a good estimate, so a modest grid
measures an error of 1e-9. Least squares always give some answer, so each correction also says
whether there is reason to distrust it.

`windows.solve_corrections` is the way in. It cuts the span by `growth`, and for each window
`newton` solves the rows of `system` on the `cells`, and `check` examines the result.
"""
