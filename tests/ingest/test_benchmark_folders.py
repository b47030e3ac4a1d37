"""What lies around the trajectories in a published batch."""

import pytest
from ingest.agent_logs import document, mini, openhands, save, swe_agent


def brief(fleet):
    return sorted((run.ticket_id, run.cost_usd, run.ticket_status) for run in fleet.runs())


@pytest.mark.parametrize("order", [1, -1])
def test_a_results_table_beside_its_trajectories_adds_only_outcomes(fleet, order):
    table = {"x": {"cost": 0.5, "api_calls": 2, "resolved": True}, "y": {"cost": 2, "resolved": False}}
    for file in [document(mini("x")), [table]][::order]:
        fleet.load(file)
    assert brief(fleet) == [("x", 0.5, "shipped"), ("y", 2, "rejected")]


def test_a_batch_with_no_deploy_ships_nothing_for_one_that_has_results_of_its_own(fleet):
    fleet.load(document(mini("x")), document({"resolved_ids": ["x"]}))
    fleet.load(document(mini("x", batch="b")), document({"resolved_ids": [], "unresolved_ids": ["x"]}), deploy="b")
    assert {run.deploy: run.ticket_status for run in fleet.runs()} == {None: "shipped", "b": "rejected"}


def test_openhands_evaluation_lines_are_outcomes_and_no_runs(fleet):
    graded = {"instance_id": "o__r-1", "test_result": {"report": {"resolved": True}}, "history": None, "metrics": None}
    fleet.load([openhands()], [graded])
    assert brief(fleet) == [("o__r-1", 0.5, "shipped")]


@pytest.mark.parametrize(
    ("path", "ticket"),
    [
        ("o__r-1/attempt_1.traj", "o__r-1"),
        ("o__r-1/o__r-2.traj", "o__r-2"),
        ("PROJ-7/run.traj.json", "PROJ-7"),
        ("PROJ-7/trajectory.json", "PROJ-7"),
        ("PROJ-7/PROJ-8.traj", "PROJ-8"),
        ("batch-2/fix-login.traj", "fix-login"),
    ],
)
def test_the_folder_names_the_task_where_the_file_does_not(fleet, tmp_path, path, ticket):
    fleet.load(save(tmp_path / path, swe_agent()))
    assert fleet.run().ticket_id == ticket


def test_one_model_with_and_without_its_route(fleet):
    trajectory = mini()
    answered_as = trajectory["messages"][2]["extra"]["response"]["model"]
    trajectory["info"]["config"]["model"] = {"model_name": f"@vendor/{answered_as}"}
    fleet.load(document(trajectory))
    assert fleet.run().model == f"vendor/{answered_as}"
