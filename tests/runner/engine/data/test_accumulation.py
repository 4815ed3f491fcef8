from hypothesis import given
from hypothesis import strategies as st

from runner.engine.data.accumulation import AccumulationSchedule


@given(st.integers(1, 7), st.dictionaries(st.integers(0, 4), st.integers(1, 9), max_size=3))
def test_steps_fall_where_a_loop_over_epochs_and_batches_puts_them(batches, accumulation):
    accumulation_schedule, steps, size = AccumulationSchedule(batches, accumulation), 0, 1
    for epoch in range(6):
        size = accumulation.get(epoch, size)
        for index in range(batches):
            ends = (index + 1) % size == 0 or index + 1 == batches
            assert accumulation_schedule.place(epoch * batches + index)[:6] == (
                steps + 1,
                epoch,
                index,
                size,
                index % size == 0,
                ends,
            )
            steps += ends
            if ends:
                assert (accumulation_schedule.batches_in(steps), accumulation_schedule.epoch_of(steps)) == (
                    epoch * batches + index + 1,
                    epoch,
                )
        assert accumulation_schedule.steps_in(epoch + 1) == steps
