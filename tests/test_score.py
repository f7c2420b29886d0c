import json

import numpy as np
import pytest
import scipy.stats
from conftest import rams_folder, rams_record, read_lines, write_lines

import pos_tags
from eventlens.extract import score

OFFICIAL = {
    "rams": {"span": 52.3857, "head": 63.3201},
    "wikievents": {
        "span": 57.8283,
        "head": 68.9394,
        "coref": 62.3737,
        "head_identification": 70.9596,
        "coref_identification": 65.1515,
    },
}


@pytest.mark.parametrize("dataset", OFFICIAL)
def test_the_official_scorers_values(scprg_py, real_data, dataset):
    scores = scprg_py(
        "--dataset",
        dataset,
        "--data",
        real_data(dataset),
        "--score",
        real_data("scoring") / f"{dataset}_dev.jsonl",
    )
    assert {key: scores[key]["f1"] for key in OFFICIAL[dataset]} == pytest.approx(OFFICIAL[dataset], abs=1e-4)
    if dataset == "rams":
        assert [scores["span"]["precision"], scores["span"]["recall"]] == pytest.approx(
            [57.4074, 48.1718], abs=1e-4
        )


def test_scores_counted_by_hand(scprg_py, tmp_path):
    folder = rams_folder(tmp_path / "own")
    found = [[1, 1], [0, 0, "HOST", 1], [0, 0, "host", 1], [3, 3, "evt001arg02guest"], [8, 8, "place", 1]]
    args = [
        "--dataset",
        folder,
        "--score",
        write_lines(tmp_path / "p.jsonl", [{"doc_key": "dev0", "predictions": [found]}]),
    ]
    scores = scprg_py(*args)
    assert scores["span"] == {"precision": 50, "recall": pytest.approx(100 / 6), "f1": 25, "gold": 12}
    assert scores["by_role"]["guest"]["f1"] == 0 and scores["by_distance"]["1"]["recall"] == 25
    assert (
        "head" not in scores and "pos_tags.precompute heads" in scprg_py.err and "3 of the 4" in scprg_py.err
    )

    documents = [sum(record["sentences"], []) for record in read_lines(folder / "dev.jsonlines")]
    chains = {pos_tags.document_key(words): [*range(1, len(words)), len(words) - 1] for words in documents}
    (folder / "heads.json").write_text(json.dumps(chains))  # each word hangs on the next
    assert scprg_py(*args)["head"]["precision"] == 75


def test_a_head_is_found_by_climbing():
    assert [score.head(span, [2, 2, 4, 2, 4]) for span in [(0, 4), (0, 2), (3, 5)]] == [2, 0, 3]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([("other", [])], "other is not an event of this split"),
        ([("dev0", []), ("dev0", [])], "line 2: dev0 is predicted twice"),
        ([("dev0", [[[1, 1], [3, 99, "host"]]])], "outside the 12 words"),
        ([("dev0", [[[1, 2]]])], "inclusive end"),
        ([("dev0", [[[1, 1], [3]]])], "wrong shape"),
    ],
)
def test_mistakes_in_predictions(scprg_py, tmp_path, lines, message):
    path = write_lines(tmp_path / "p.jsonl", [{"doc_key": key, "predictions": found} for key, found in lines])
    assert message in scprg_py.refuses("--dataset", rams_folder(tmp_path / "own"), "--score", path)


def test_keys_that_fit_both_splits_are_not_guessed_at(scprg_py, tmp_path):
    for split in ("dev", "test"):
        write_lines(tmp_path / f"{split}.jsonl", [rams_record("1")])
    path = write_lines(tmp_path / "p.jsonl", [{"doc_key": "1", "predictions": []}])
    assert "--split" in scprg_py.refuses("--dataset", tmp_path, "--score", path)


def test_a_role_that_the_data_set_lacks_is_named(scprg_py, tmp_path):
    line = {"doc_key": "dev0", "predictions": [[[1, 1], [0, 0, "hots", 1], [2, 3, "guest", 1]]]}
    scprg_py("--dataset", rams_folder(tmp_path / "own"), "--score", write_lines(tmp_path / "p.jsonl", [line]))
    assert "not in the data set: hots." in scprg_py.err


def test_the_difference_and_its_interval_equal_scipys_paired_bootstrap(scprg_py, tmp_path):
    """Two events to a document. Each system finds the host always, and the place in some documents."""
    records = [rams_record(f"e{i}") | {"source_url": f"article{i // 2}"} for i in range(120)]
    write_lines(tmp_path / "own/dev.jsonl", records)
    right = np.random.default_rng(0).random((2, 60)) < [[0.7], [0.4]]
    for name, system in zip("ab", right, strict=True):
        found = [[[1, 1], [0, 0, "host"], [8, 8 if system[i // 2] else 9, "place"]] for i in range(120)]
        write_lines(tmp_path / name, [{"doc_key": f"e{i}", "predictions": [x]} for i, x in enumerate(found)])
    scores = scprg_py("--dataset", "own", "--score", "a", "--against", "b")
    for key, points in [("difference", 40), ("difference_across_sentences", 100)]:
        each = points * (right[0] * 1.0 - right[1])
        low, high = scipy.stats.bootstrap([each], np.mean, method="percentile", rng=0).confidence_interval
        assert scores[key]["f1"] == pytest.approx(each.mean())
        assert [scores[key]["low"], scores[key]["high"]] == pytest.approx([low, high], abs=points / 50)
    assert scprg_py("--dataset", "own", "--score", "a", "--against", "a")["difference"]["high"] == 0
