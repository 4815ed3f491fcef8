_target_: tests.support.user_code.whole_steps.rows
