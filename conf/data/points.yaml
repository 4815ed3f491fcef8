# A few rows, written out in the config. They are also the test rows.
_target_: runner.plugins.data.points
x: [1, 2, 3, 4]
y: [0, -1, -2, -3]
