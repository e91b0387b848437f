import threading

import pytest

from comem_jax.devices.prefetch import ahead


@pytest.mark.parametrize("count", [0, 1, 2, 7])
def test_the_items_come_in_order(count):
    assert list(ahead(iter(range(count)))) == list(range(count))


def test_it_works_ahead_but_no_further_than_asked_and_leaves_no_thread():
    made, third = [], threading.Event()

    def items():
        for item in range(100):
            made.append(item)
            if item == 2:
                third.set()
            yield item

    early = ahead(items(), depth=2)
    assert next(early) == 0 and third.wait(60)
    early.close()
    assert made == [0, 1, 2]
    assert not any(thread.name.startswith("comem-batches") for thread in threading.enumerate())


def test_an_error_waits_for_its_turn():
    early = ahead(1 // item for item in (1, 0))
    assert next(early) == 1
    with pytest.raises(ZeroDivisionError):
        next(early)
