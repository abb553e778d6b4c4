"""Content distances: compares listed items with the user's profile, and with each other, by catalogue data.

The distance of two items is 1 − cosine. With embeddings, which have unit length, the cosine is their dot product. With
tag sets A and B, it is |A ∩ B| / √(|A|·|B|). In this module, `dimension` is the embedding dimension, or 0 for tags.
"""

import math
from typing import NamedTuple

import numpy as np

from streamer.columnar.columns import Array, RaggedArray
from streamer.columnar.jit import kernel, kernel_helper, slice_helper, vectorized_helper
from streamer.engine.encoding import EncodedLists
from streamer.engine.memory.id_table import IdTable
from streamer.engine.stores.items.catalogue import Catalogue, ItemArrays


class ContentFacts(NamedTuple):
    """The field names are the column names that metrics read."""

    # One value for each listed item:
    described: Array  # whether the item has tags or an embedding, whichever the distances use
    content_distance_min: Array
    content_distance_mean: Array
    # One value for each list:
    inner_content_cosines: Array  # the sum of the cosines of all item pairs in the list
    tag_divergence: Array  # the Jensen-Shannon divergence of the list's and the profile's tags, in bits


class _CatalogueLists(NamedTuple):
    """Lists and their users' profiles, with catalogue codes as items."""

    offsets: Array
    items: Array
    profile_offsets: Array
    profiles: Array


def compute_content_facts(
    catalogue: Catalogue, item_ids: IdTable, lists: EncodedLists, profiles: RaggedArray[Array] | None
) -> ContentFacts:
    """`profiles` has one row for each list. It is needed only if `catalogue.has_content`."""
    item_count = len(lists.items)
    list_count = len(lists.time)
    min_distances, mean_distances = np.full((2, item_count), np.nan)
    facts = ContentFacts(
        np.zeros(item_count, bool), min_distances, mean_distances, np.zeros(list_count), np.full(list_count, np.nan)
    )
    if profiles is None or not catalogue.has_content:
        return facts
    codes = catalogue.translate_item_codes(np.concatenate([lists.items, profiles.values]), item_ids)
    translated = _CatalogueLists(lists.offsets, codes[:item_count], profiles.offsets, codes[item_count:])
    tag_limit = catalogue.tag_names.code_limit
    features = catalogue.embeddings if catalogue.embedding_dimension else catalogue.tags
    _compute_distances(translated, features, catalogue.embedding_dimension, np.zeros(tag_limit, np.uint8), facts)
    _compute_tag_divergences(translated, catalogue.tags, np.zeros(tag_limit), np.zeros(tag_limit), facts.tag_divergence)
    return facts


@slice_helper
def _get_row(arrays: ItemArrays, item: int) -> Array:
    return arrays.values[arrays.starts[item] : arrays.starts[item] + arrays.lengths[item]]


@vectorized_helper
def _compute_dot_product(left: Array, right: Array) -> float:
    total = 0.0
    for index in range(len(left)):
        total += np.float64(left[index]) * np.float64(right[index])
    return total


@kernel_helper
def _aggregate_cosines(
    features: ItemArrays, dimension: int, item: int, other_items: Array, tag_mask: Array
) -> tuple[int, float, float]:
    """Returns the count, sum and maximum of the cosines between `item` and those `other_items` that have features.

    If `dimension` is 0, `tag_mask` must be 1 exactly for the tags of `item`.
    """
    item_features = _get_row(features, item)
    count = 0
    cosine_sum = 0.0
    max_cosine = -1.0
    for other_item in other_items:
        other_features = _get_row(features, other_item)
        if len(other_features) == 0 or (dimension and len(other_features) != dimension):
            continue
        if dimension:
            cosine = 1.0 if other_item == item else min(_compute_dot_product(item_features, other_features), 1.0)
        else:
            shared_tag_count = 0
            for tag in other_features:
                shared_tag_count += tag_mask[int(tag)]
            cosine = shared_tag_count / math.sqrt(len(item_features) * len(other_features))
        count += 1
        cosine_sum += cosine
        max_cosine = max(max_cosine, cosine)
    return count, cosine_sum, max_cosine


@kernel_helper
def _set_tag_values(tags: Array, values_by_tag: Array, value: int) -> None:
    for index in range(len(tags)):
        values_by_tag[int(tags[index])] = value


@kernel
def _compute_distances(
    lists: _CatalogueLists, features: ItemArrays, dimension: int, tag_mask: Array, facts: ContentFacts
) -> None:
    """Fills in all of `facts` except `tag_divergence`. `tag_mask` is a scratch array of zeros."""
    for row in range(len(lists.offsets) - 1):
        start = lists.offsets[row]
        items = lists.items[start : lists.offsets[row + 1]]
        profile = lists.profiles[lists.profile_offsets[row] : lists.profile_offsets[row + 1]]
        for rank in range(len(items)):
            item_features = _get_row(features, items[rank])
            if len(item_features) == 0 or (dimension and len(item_features) != dimension):
                continue
            facts.described[start + rank] = True
            tags = item_features[: 0 if dimension else len(item_features)]
            _set_tag_values(tags, tag_mask, 1)
            _, inner_cosine_sum, _ = _aggregate_cosines(features, dimension, items[rank], items[:rank], tag_mask)
            facts.inner_content_cosines[row] += inner_cosine_sum
            count, cosine_sum, max_cosine = _aggregate_cosines(features, dimension, items[rank], profile, tag_mask)
            _set_tag_values(tags, tag_mask, 0)
            if count:
                facts.content_distance_min[start + rank] = max(1 - max_cosine, 0.0)
                facts.content_distance_mean[start + rank] = max(1 - cosine_sum / count, 0.0)


@kernel_helper
def _add_tag_weights(tags: ItemArrays, items: Array, weights: Array) -> int:
    """Splits a weight of 1 for each item evenly among its tags. Returns the number of `items` that have a tag."""
    tagged_count = 0
    for item in items:
        item_tags = _get_row(tags, item)
        tagged_count += len(item_tags) > 0
        for tag in item_tags:
            weights[tag] += 1 / len(item_tags)
    return tagged_count


@kernel
def _compute_tag_divergences(
    lists: _CatalogueLists, tags: ItemArrays, list_weights: Array, profile_weights: Array, divergences: Array
) -> None:
    """Fills in `divergences`. `list_weights` and `profile_weights` are scratch arrays of zeros, indexed by tag."""
    for row in range(len(divergences)):
        items = lists.items[lists.offsets[row] : lists.offsets[row + 1]]
        profile = lists.profiles[lists.profile_offsets[row] : lists.profile_offsets[row + 1]]
        list_total = _add_tag_weights(tags, items, list_weights)
        profile_total = _add_tag_weights(tags, profile, profile_weights)
        # Distributions with disjoint tags diverge by 1 bit, and each shared tag adds a negative term.
        divergence = 1.0
        for item in items:
            for tag in _get_row(tags, item):
                if list_weights[tag] and profile_weights[tag]:
                    list_share = list_weights[tag] / list_total
                    profile_share = profile_weights[tag] / profile_total
                    share_sum = list_share + profile_share
                    list_term = list_share * math.log2(list_share / share_sum)
                    profile_term = profile_share * math.log2(profile_share / share_sum)
                    divergence += (list_term + profile_term) / 2
                list_weights[tag] = 0
        for item in profile:
            _set_tag_values(_get_row(tags, item), profile_weights, 0)
        if list_total and profile_total:
            divergences[row] = max(divergence, 0.0)
