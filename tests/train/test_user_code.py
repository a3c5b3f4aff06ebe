"""Whatever the user's code does, the caller gets a result or a named error."""

import asyncio
import gc
import re
import sys
import threading
import time

import pytest

from keelrl import DataError
from keelrl.toolkit.threads import start_thread
from keelrl_train.user_code import call_user_code


def runaway_regex():
    return re.match(r"(a+)+$", "a" * 80 + "b")


def huge_power():
    nine = 9
    return nine**nine**nine


def makes_up_a_result():
    try:
        time.sleep(1000)
    except:  # noqa: E722
        return 0


def retries_for_ever():
    def attempt():
        while True:
            try:
                time.sleep(1000)
            except:  # noqa: E722
                continue

    while True:
        try:
            attempt()
        except:  # noqa: E722
            continue


async def waits():
    await asyncio.sleep(1000)


@pytest.mark.timeout(120)
@pytest.mark.parametrize("hang", [runaway_regex, huge_power, makes_up_a_result, retries_for_ever, waits])
def test_the_deadline_holds(hang):
    tracer = sys.gettrace()
    with pytest.raises(DataError, match=r"The grader timed out: it took over 0\.05 s"):
        call_user_code("The grader", hang, 0.05)
    assert sys.gettrace() is tracer
    assert call_user_code("The grader", lambda: 7, 60) == 7


def test_an_old_break_does_not_touch_a_later_or_an_outer_call():
    kept = []

    def keeps_it():
        try:
            time.sleep(1000)
        except BaseException as error:
            kept.append(error)

    def outer():
        for hang in (keeps_it, makes_up_a_result):
            with pytest.raises(DataError, match="inner timed out"):
                call_user_code("The inner", hang, 0.05)
        kept.clear()
        gc.collect()
        return 7

    assert call_user_code("The outer", outer, 60) == 7


def test_the_deadline_holds_outside_the_main_thread():
    released = threading.Event()
    with pytest.raises(DataError, match="timed out"):
        start_thread(lambda: call_user_code("The grader", released.wait, 0.05), "caller").result()
    released.set()


@pytest.mark.parametrize("error", [SystemExit(0), asyncio.CancelledError(), TimeoutError("mine"), BaseException()])
def test_whatever_is_raised_is_named(error):
    def plain():
        raise error

    async def awaited():
        raise error

    for function in (plain, awaited):
        with pytest.raises(DataError, match=rf"The grader raised {type(error).__name__}.*test_user_code.py:\d+"):
            call_user_code("The grader", function, 60)
    assert call_user_code("The grader", lambda: asyncio.sleep(0, "alive")) == "alive"
