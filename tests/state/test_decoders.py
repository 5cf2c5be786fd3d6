"""Decoders whose caches a session keeps."""

import functools

import numpy as np
import pytest
from decoders import GROUPS, PAIRS, WIDTH, concatenating, expected_steps, group_query, step_inputs

import tensorkiln as kiln
from graphs import relative_error
from tensorkiln._library import CTensor, library
from tensorkiln._tensors import DTYPE_CODES

FORMS = {"filled": group_query, "appended": concatenating}
CAPACITY = 12


@functools.cache
def built(kind, device, capacity=CAPACITY, **options):
    model = FORMS[kind]()
    shapes = {"past": (0, 4, capacity)} if capacity else None
    return model, kiln.build(
        model, device=device, state=PAIRS, shapes=shapes, optimization_level=0, **options
    )


def follow(session, steps, error=1e-5):
    for inputs, logits, _ in steps:
        outputs = session.run(inputs)
        assert list(outputs) == ["logits"]
        assert relative_error(outputs["logits"], logits) < error


@pytest.fixture(params=FORMS)
def kind(request):
    return request.param


def test_a_session_gives_what_passing_the_past_does(device, kind):
    model, engine = built(kind, device)
    steps = list(expected_steps(model, 2, [5, 1, 1, 1, 1, 1, 1]))
    for each in (engine, kiln.load(engine.to_bytes(), device=device)):
        assert [state["kind"] for state in each.describe()["state"]] == [kind] * 4
        session = each.session()
        follow(session, steps)
        assert session.length == 11
        for name, value in session.get_state().items():
            assert relative_error(value, steps[-1][2][name]) < 1e-5


def test_no_kernel_copies_a_cache_and_nothing_is_read_back(device, kind):
    described = built(kind, device, capacity=4096)[1].describe()
    assert all(buffer["kind"] != "late" for buffer in described["buffers"])
    caches = {i for i, x in enumerate(described["buffers"]) if x.get("name", "")[:5] == "past."}
    assert not any(caches & set(kernel["buffers"]) for kernel in described["kernels"])
    if kind == "filled":
        caches = {i for i, x in enumerate(described["buffers"]) if "present" in x.get("name", "")}
        users = [x["operations"] for x in described["kernels"] if caches & set(x["buffers"])]
        assert [x.rpartition("+")[2] for x in users] == ["paged_attention"] * 2


def test_a_full_session_refuses_a_run_and_stays_usable(device, kind):
    model, engine = built(kind, device)
    steps = list(expected_steps(model, 1, [10, 1, 1]))
    session = engine.session()
    follow(session, steps[:1])
    with pytest.raises(kiln.Error, match=r"full.*holds 10 of a capacity of 12.*adds 3.*reset"):
        session.run(step_inputs(model, 1, 10, 3))
    follow(session, steps[1:])
    with pytest.raises(kiln.Error, match="full"):
        session.run(step_inputs(model, 1, 12, 1))
    session.reset()
    assert session.length == 0
    follow(session, steps)


def test_another_batch_size_needs_a_reset(device, kind):
    model, engine = built(kind, device)
    one, three = (list(expected_steps(model, batch, [3, 1])) for batch in (1, 3))
    session = engine.session()
    follow(session, one[:1])
    with pytest.raises(kiln.Error, match=r"batch.* of 1 .*batch = 3; reset"):
        session.run(three[1][0])
    follow(session, one[1:])
    session.reset()
    follow(session, three)


def test_sessions_of_one_engine_keep_apart(device, kind):
    model, engine = built(kind, device)
    runs = [(engine.session(), list(expected_steps(model, 1, [n, 1, 1]))) for n in (2, 5)]
    for index in range(3):
        for session, steps in runs:
            follow(session, steps[index : index + 1])


def test_a_cache_with_no_range_grows(device, kind):
    model, engine = built(kind, device, capacity=None)
    follow(engine.session(), expected_steps(model, 1, [255, 1, 1, 260, 1]))


def test_a_session_can_go_back_or_begin_from_a_given_past(device, kind):
    model, engine = built(kind, device)
    steps = list(expected_steps(model, 1, [4, 1, 1]))
    session = engine.session()
    follow(session, steps[:1])
    session.run(step_inputs(model, 1, 4, 3))
    session.truncate(4)
    follow(session, steps[1:])
    with pytest.raises(kiln.Error, match="holds 6 positions"):
        session.truncate(7)
    session = engine.session()
    follow(session, [(steps[1][0] | steps[0][2], *steps[1][1:]), steps[2]])


def test_an_appended_past_may_still_be_passed(device):
    model, engine = built("appended", device)
    (_, _, past), (inputs, logits, present) = expected_steps(model, 2, [3, 2])
    outputs = engine.run(inputs | past)
    assert relative_error(outputs["logits"], logits) < 1e-5
    assert relative_error(outputs["present.1.v"], present["past.1.v"]) < 1e-5


def test_a_length_past_the_capacity_is_reported(device):
    model, engine = built("filled", device)
    session = engine.session()
    with pytest.raises(kiln.Error, match=r"GroupQueryAttention.*12"):
        session.run(step_inputs(model, 1, CAPACITY, 1))
    follow(session, expected_steps(model, 1, [2, 1]))


def test_a_window_and_a_cap(device):
    model = group_query(local_window_size=3, softcap=1.5, rotary_interleaved=1)
    engine = kiln.build(model, device=device, state=PAIRS, optimization_level=0)
    follow(engine.session(), expected_steps(model, 2, [5, 1, 1]))


def test_a_cache_takes_the_type_in_which_it_is_computed(device, kind):
    model, engine = built(kind, device, precision="fp16")
    assert engine.inputs["past.0.k"].dtype == engine.outputs["present.1.v"].dtype == np.float16
    assert engine.describe()["state"][0]["kind"] == kind
    follow(engine.session(), expected_steps(model, 2, [5, 1, 1]), 1e-2)


def test_a_refit_keeps_the_state_and_its_capacity(kind):
    model, engine = built(kind, "cpu")
    session = engine.refit(model).session()
    follow(session, expected_steps(model, 1, [CAPACITY]))
    with pytest.raises(kiln.Error, match="full"):
        session.run(step_inputs(model, 1, CAPACITY, 1))


def test_kernels_that_work_in_place_are_verified(device, kind):
    shapes = {"batch": 2, "new": 3, "past": (0, 9, 9)}
    shapes |= {"total": (3, 12, 12)} if kind == "appended" else {}
    engine = kiln.build(
        FORMS[kind](),
        device=device,
        state=PAIRS,
        shapes=shapes,
        verify_tactics=True,
        optimization_level=0,
    )
    assert len(engine.state) == 4


def test_a_capacity_may_be_given_at_run_time(device, kind):
    model, engine = built(kind, device)
    session = engine.session()
    for name in engine.state:
        shape = CTensor(DTYPE_CODES["float32"], 4, (1, GROUPS, 5, WIDTH))
        library.kiln_session_set_state(session._context.handle, name.encode(), shape)
    for _ in range(2):
        follow(session, expected_steps(model, 1, [4, 1]))
        with pytest.raises(kiln.Error, match="capacity of 5"):
            session.run(step_inputs(model, 1, 5, 1))
        session.reset()


def test_a_decoder_with_state_can_be_calibrated(kind):
    model = FORMS[kind]()
    steps = list(expected_steps(model, 1, [6, 1]))
    past = {
        name: np.pad(x, [(0, 0), (0, 0), (0, int(kind == "filled")), (0, 0)])
        for name, x in steps[0][2].items()
    }
    samples = [steps[1][0] | past]
    engine = kiln.build(model, device="cpu", state=PAIRS, precision="int8", calibration=samples)
    assert np.isfinite(engine.session().run(steps[0][0])["logits"]).all()
    assert relative_error(engine.run(samples[0])["logits"], steps[1][1]) < 0.1
