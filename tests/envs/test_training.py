import rollwright as rw
from rollwright import envs


def test_adapters_train_together_in_worker_processes(tiny, tmp_path):
    lake = envs.gymnasium(
        "FrozenLake-v1", options={"desc": ["SG"], "is_slippery": False}, actions=list("ldru"), max_turns=2
    )
    sums = envs.reasoning_gym("chain_sum")
    tasks = [
        rw.Task("lake", lake, data=envs.seeds, eval_data=envs.seeds, weight=20),
        rw.Task("mines", envs.gem("game:Minesweeper-v0-hard", history=0), data=envs.seeds, max_tokens=2),
        rw.Task("noughts", envs.textarena("TicTacToe-v0", players=2), data=envs.seeds, max_tokens=2),
        rw.Task("sums", data=sums, reward=sums.score, max_tokens=2),
    ]
    run = rw.train(model=tiny("gentle"), tasks=tasks, out=tmp_path, steps=6, groups_per_step=4, lr=5e-3)
    assert {(episode.task, episode.reason) for episode in run.episodes()} == {(task.name, None) for task in tasks}
    before, after = run.evaluations()
    assert after["reward"] > before["reward"] + 0.2
