_target_: tests.support.user_code.parts.points
rows: 16
