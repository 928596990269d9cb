"""Each trigger of a detector run, by name."""

import numpy as np

from firmware_app.association.frames import RegisteredFrame
from firmware_app.association.scheduler import DetectionScheduler
from testing.scenario import DISTRACTOR, LEFT, SUBJECT, Scenario, repeat_figures
from testing.scenes import draw_frame

ALONE = repeat_figures((SUBJECT, LEFT))


def collect_triggers(results):
    return [result.request.trigger for result in results if result.request]


def create_tracking_scenario(**target):
    scenario = Scenario(**target)
    scenario.run_frames(30, ALONE)
    return scenario


def list_active_triggers(scenario):
    manager = scenario.manager
    scheduler = DetectionScheduler(manager.tracks, None)
    frame = RegisteredFrame(*scenario.frames[-1])
    return [trigger for trigger, _ in scheduler.list_triggers(frame, manager.target)]


def test_acquire_without_a_target():
    assert set(collect_triggers(Scenario().run_frames(30))) == {"acquire"}


def test_no_trigger_while_an_isolated_target_is_stationary():
    assert collect_triggers(create_tracking_scenario().run_frames(30, ALONE)) == []


def test_apce_then_search_when_the_target_disappears():
    triggers = collect_triggers(create_tracking_scenario(box=LEFT).run_frames(60))
    assert (triggers[0], triggers[-1]) == ("apce", "search")


def test_periodic_with_look_every_s():
    scenario = create_tracking_scenario(**{"class": "person", "look_every_s": 0.4})
    assert collect_triggers(scenario.run_frames(26, ALONE)) == ["periodic"] * 2


def test_proximity_beside_a_distractor():
    figures = repeat_figures((SUBJECT, LEFT), (DISTRACTOR, LEFT.translate_by(60, 0)))
    assert "proximity" in collect_triggers(Scenario(box=LEFT).run_frames(30, figures))


def test_scale_when_the_target_grows():
    results = create_tracking_scenario().run_frames(
        60, lambda index: [(SUBJECT, LEFT.scale_by(1.008 ** (index - 30)))]
    )
    assert "scale" in collect_triggers(results)


def test_confidence_when_the_posterior_is_uncertain():
    scenario = create_tracking_scenario()
    scenario.manager.target.confidence = 0.8
    assert list_active_triggers(scenario) == ["confidence"]


def test_gallery_once_the_target_has_an_embedding():
    scenario = create_tracking_scenario()
    scenario.manager.target.model.gallery.add_embedding(np.eye(512)[0], 0.0)
    assert list_active_triggers(scenario) == ["gallery"]


def test_tap_for_a_point_selection():
    scenario = create_tracking_scenario()
    scenario.manager.select_target(scenario.frames[-1:], LEFT.centre)
    assert collect_triggers(scenario.run_frames(1, ALONE)) == ["tap"]


def test_preview_while_a_page_shows_every_object():
    scenario = create_tracking_scenario()
    frame = scenario.frames[-1]._replace(image=draw_frame((SUBJECT, LEFT)), time_s=1.0)
    assert scenario.manager.process_frame(frame, is_previewing=True).request.trigger == "preview"
