_target_: tests.support.resume_parts.Stoppable
