"""Times `streamer.score` on MovieTweetings against RecTools and Microsoft Recommenders.

    python -m benchmarks.frames DATA

DATA is the directory that contains movietweetings/. Every library starts from pandas frames in memory. The peers
score against one fixed history, while streamer scores each list against the history at its timestamp.
"""

import argparse
import functools
import tempfile
from pathlib import Path
from typing import Any

import pandas as pd

import streamer
from benchmarks.markdown import print_row
from benchmarks.parity.libraries import explode_lists, read_movietweetings, run_peer_script
from benchmarks.parity.peers.timing import measure_median_seconds

ID_COLUMNS = ["user_id", "item_id"]
RUN_COUNT = 9


def convert_ids_to_integers(interactions: pd.DataFrame, lists: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    integer_items = lists["items"].map(lambda items: list(map(int, items)))
    integer_lists = lists.astype({"user_id": int}).assign(items=integer_items)
    return interactions.astype(dict.fromkeys(ID_COLUMNS, int)), integer_lists


def select_last_unseen_items(interactions: pd.DataFrame, lists: pd.DataFrame) -> pd.DataFrame:
    """Returns a row per unseen item of each user's last list. Recommenders accepts no other input."""
    rows = explode_lists(lists.drop_duplicates("user_id", keep="last")).astype({"item_id": int})
    rows = rows.merge(interactions[ID_COLUMNS].drop_duplicates(), how="left", indicator=True)
    return rows[rows["_merge"] == "left_only"][[*ID_COLUMNS, "rank"]]


def measure_peer(library: str, interactions: pd.DataFrame, item_rows: pd.DataFrame, *arguments: str) -> list[float]:
    """Returns the median wall and CPU seconds of `library`."""
    with tempfile.TemporaryDirectory() as directory:
        interactions[ID_COLUMNS].drop_duplicates().to_csv(Path(directory, "history.csv"), index=False)
        item_rows[[*ID_COLUMNS, "rank"]].to_csv(Path(directory, "lists.csv"), index=False)
        return run_peer_script(library, "time", directory, *arguments)


def measure_streamer(interactions: pd.DataFrame, lists: pd.DataFrame, **settings: Any) -> list[float]:
    """Returns the median wall and CPU seconds of `streamer.score`."""
    return measure_median_seconds(functools.partial(streamer.score, interactions, lists, **settings), RUN_COUNT)


def print_comparison(task: str, streamer_seconds: list[float], peer_name: str, peer_seconds: list[float]) -> None:
    streamer_wall, streamer_cpu = streamer_seconds
    peer_wall, peer_cpu = peer_seconds
    print_row(
        task,
        f"{streamer_wall * 1000:,.0f} ({streamer_cpu * 1000:,.0f})",
        peer_name,
        f"{peer_wall * 1000:,.0f} ({peer_cpu * 1000:,.0f})",
        f"{peer_wall / streamer_wall:.1f} ({peer_cpu / streamer_cpu:.1f})",
    )


def compare_with_recommenders(interactions: pd.DataFrame, lists: pd.DataFrame, unseen_rows: pd.DataFrame) -> None:
    peer_name = "Recommenders: serendipity and diversity"
    peer_seconds = measure_peer("recommenders", interactions, unseen_rows)
    print_comparison("All metrics, all lists", measure_streamer(interactions, lists), peer_name, peer_seconds)
    served_at = interactions["timestamp"].max() + 1
    seconds = measure_streamer(interactions, unseen_rows, served_at=served_at, history="all", profile_size="all")
    print_comparison("All metrics, the peer's lists and full history", seconds, peer_name, peer_seconds)


def compare_with_rectools(interactions: pd.DataFrame, lists: pd.DataFrame, id_type: str) -> None:
    item_rows = explode_lists(lists).astype({"item_id": interactions["item_id"].dtype})
    # RecTools accepts one list per user. Novelty does not depend on the user, so each list gets a distinct user id.
    peer_rows = item_rows.assign(user_id=item_rows["request_id"].factorize()[0])
    peer_seconds = measure_peer("rectools", interactions, peer_rows, id_type)
    for row_unit, frame in (("list", lists), ("item", item_rows)):
        seconds = measure_streamer(interactions, frame, enabled_metrics="novelty")
        task = f"Novelty, {id_type} ids, a row per {row_unit}"
        print_comparison(task, seconds, "RecTools: MeanInvUserFreq", peer_seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data_directory", type=Path, metavar="DATA")
    text_interactions, text_lists = read_movietweetings(parser.parse_args().data_directory)
    interactions, lists = convert_ids_to_integers(text_interactions, text_lists)
    unseen_rows = select_last_unseen_items(interactions, lists)
    print(
        f"{len(interactions):,} interactions and {len(lists):,} lists, of which Recommenders accepts",
        f"{unseen_rows['user_id'].nunique():,}. Medians in ms, as wall time (CPU time).\n",
    )
    print("| Task | streamer | Peer | Peer's time | Speedup |\n|---|--:|---|--:|--:|")
    compare_with_recommenders(interactions, lists, unseen_rows)
    compare_with_rectools(text_interactions, text_lists, "text")
    compare_with_rectools(interactions, lists, "integer")


if __name__ == "__main__":
    main()
