"""The stratified difference in means of a variant and its control, and a confidence sequence for it.

The variant and the control are the two *arms*. Each column (metric) is estimated separately.

1. **Stratify by time** (`close_minute`). Whole minutes are joined into a *run*, which closes once it has lists of both
   arms. A run that has only one arm for too long is discarded, so time in which one arm was served alone does not
   count. Closed runs are joined into a *stratum*, which closes once each arm has _MIN_STRATUM_LIST_COUNT lists.
2. **Estimate the difference** (`estimate_differences`) as the mean of the differences within the strata, with
   Cochran-Mantel-Haenszel weights. A daily cycle or a change of the traffic split therefore cannot look like an effect.
3. **Estimate its variance** by a delete-a-group jackknife over the user buckets, which clusters the error by user.
   The variance of independent lists is its lower bound.
4. **Scale the standard error** by the critical value of a normal-mixture confidence sequence
   (`compute_critical_value`), which stays valid however often the result is read.

Notation: in stratum s, the variant has n_s values with mean x_s, and the control has m_s values with mean y_s.

    w_s = n_s · m_s / (n_s + m_s)      the stratum's weight
    W   = Σ w_s                        the total weight
    Δ   = Σ w_s · (x_s − y_s) / W      the difference
    B   = USER_BUCKET_COUNT

Every estimator is a function of sums over the closed strata, so the state has a constant size for each segment.
"""

from typing import NamedTuple

import numpy as np

from streamer.columnar.columns import Array
from streamer.columnar.jit import kernel, kernel_helper
from streamer.engine.aggregate.partial import COUNT, SUM, USER_BUCKET_COUNT
from streamer.settings.values import DAY_MS, MINUTE_MS

ERROR_RATE = 0.05  # the probability that the interval ever excludes the true difference
NO_CONTROL = -1  # the control index of a segment that is not compared

_MIN_STRATUM_LIST_COUNT = 30  # in each arm
# A run that has lists of only one arm is discarded when it reaches either limit.
_MAX_SINGLE_ARM_LIST_COUNT = 50
_MAX_SINGLE_ARM_MINUTES = DAY_MS // MINUTE_MS
# φ: the precision of the normal mixture, in the unit of W. The critical value is smallest near W = 10 φ.
_PRIOR_WEIGHT = 50
# Widens the interval in proportion to the means, so that rounding error in a constant metric is not significant.
_RELATIVE_ROUNDING_TOLERANCE = 1e-9

# Indices into the arrays of ArmSums.
_VARIANT, _CONTROL = range(2)  # the arm
_WEIGHTED_DIFFERENCE, _WEIGHT = range(2)  # Σ w_s · (x_s − y_s), and Σ w_s
_WEIGHTED_CONTROL_MEAN, _SUM_OF_SQUARES, _DEGREES_OF_FREEDOM = range(3)  # Σ w_s · y_s; see _add_arm_dispersion
_FULL_SAMPLE = USER_BUCKET_COUNT  # the jackknife replicate that omits no bucket
_LIST_COLUMN = 0  # Every list has a value in this column, so its count is the list count.


class ArmSums(NamedTuple):
    """The sufficient statistics of one stage. The first axis of every array is the segment index."""

    run_start_minutes: Array  # [variant]: the first minute of the open run
    open_minute: Array  # [segment, bucket, SUM or COUNT, column]
    open_run: Array  # [variant, arm, bucket, SUM or COUNT, column], over the run's closed minutes
    open_stratum: Array  # [variant, arm, bucket, SUM or COUNT, column], over the stratum's closed runs
    # The remaining arrays are sums over the closed strata.
    replicates: Array  # [variant, omitted bucket or _FULL_SAMPLE, _WEIGHTED_DIFFERENCE or _WEIGHT, column]
    list_counts: Array  # [variant, arm, bucket, column]: the lists that have a value
    moments: Array  # [variant, _WEIGHTED_CONTROL_MEAN or _SUM_OF_SQUARES or _DEGREES_OF_FREEDOM, column]


class Estimates(NamedTuple):
    """Each array is [variant, column]. The confidence interval is `difference` ± `half_width`."""

    difference: Array
    half_width: Array  # not finite if there is too little data
    control_mean: Array
    variant_list_count: Array
    control_list_count: Array


def create_arm_sums(column_count: int) -> ArmSums:
    """Returns zeroed sums with capacity for one segment."""
    return ArmSums(
        run_start_minutes=np.zeros(1, np.int64),
        open_minute=np.zeros((1, USER_BUCKET_COUNT, 2, column_count)),
        open_run=np.zeros((1, 2, USER_BUCKET_COUNT, 2, column_count)),
        open_stratum=np.zeros((1, 2, USER_BUCKET_COUNT, 2, column_count)),
        replicates=np.zeros((1, USER_BUCKET_COUNT + 1, 2, column_count)),
        list_counts=np.zeros((1, 2, USER_BUCKET_COUNT, column_count)),
        moments=np.zeros((1, 3, column_count)),
    )


@kernel
def add_lists(
    sums: ArmSums,
    control_indices: Array,
    first_shared_minutes: Array,
    minute: int,
    timestamps: Array,
    segments: Array,
    buckets: Array,
    list_sums: Array,
) -> int:
    """Adds rows to the open `minute`, and closes it when a row has a later one. Returns the minute that is then open.

    The last four parameters are the columns of SegmentRows.
    """
    for row in range(len(timestamps)):
        row_minute = timestamps[row] // MINUTE_MS
        if row_minute > minute:
            close_minute(sums, control_indices, first_shared_minutes, minute, _MIN_STRATUM_LIST_COUNT)
            minute = row_minute
        _add_sums(sums.open_minute[segments[row], buckets[row]], list_sums[row])
    return minute


@kernel
def close_minute(
    sums: ArmSums, control_indices: Array, first_shared_minutes: Array, minute: int, min_stratum_list_count: int
) -> None:
    """Moves the open `minute` into each variant's run, and closes the runs and strata that are then complete.

    For each segment, `control_indices` has its control or NO_CONTROL, and `first_shared_minutes` has the first minute
    in which both had a segment. A stratum is complete when each arm has `min_stratum_list_count` lists.
    """
    for variant in range(len(control_indices)):
        control = control_indices[variant]
        if control != NO_CONTROL and minute >= first_shared_minutes[variant]:
            _extend_run(sums, variant, control, minute)
        stratum = sums.open_stratum[variant]
        if _count_smaller_arm_lists(stratum) >= min_stratum_list_count:
            _record_stratum(stratum, sums.replicates[variant], sums.list_counts[variant], sums.moments[variant])
            _clear_arms(stratum)
    for segment in range(len(control_indices)):
        if _count_lists(sums.open_minute[segment]):
            _clear_buckets(sums.open_minute[segment])


@kernel_helper
def _extend_run(sums: ArmSums, variant: int, control: int, minute: int) -> None:
    """Adds the open minute of both arms to the variant's run. A run that then has both arms moves into the stratum."""
    variant_buckets = sums.open_minute[variant]
    control_buckets = sums.open_minute[control]
    if _count_lists(variant_buckets) + _count_lists(control_buckets) == 0:
        return
    run = sums.open_run[variant]
    single_arm_list_count = _count_lists(run[_VARIANT]) + _count_lists(run[_CONTROL])  # An open run lacks one arm.
    run_minutes = minute - sums.run_start_minutes[variant]
    is_expired = single_arm_list_count >= _MAX_SINGLE_ARM_LIST_COUNT or run_minutes >= _MAX_SINGLE_ARM_MINUTES
    if single_arm_list_count == 0 or is_expired:
        _clear_arms(run)
        sums.run_start_minutes[variant] = minute
    _add_arms(run, variant_buckets, control_buckets)
    if _count_smaller_arm_lists(run):
        _add_arms(sums.open_stratum[variant], run[_VARIANT], run[_CONTROL])
        _clear_arms(run)


@kernel_helper
def _record_stratum(stratum: Array, replicates: Array, list_counts: Array, moments: Array) -> None:
    """Adds a complete stratum to one variant's sums. A column is skipped if either arm has no value in it."""
    variant_buckets = stratum[_VARIANT]
    control_buckets = stratum[_CONTROL]
    for column in range(variant_buckets.shape[2]):
        variant_sum = _sum_buckets(variant_buckets, SUM, column)
        variant_count = _sum_buckets(variant_buckets, COUNT, column)
        control_sum = _sum_buckets(control_buckets, SUM, column)
        control_count = _sum_buckets(control_buckets, COUNT, column)
        if variant_count == 0 or control_count == 0:
            continue
        _add_to_replicate(replicates[_FULL_SAMPLE], column, variant_sum, variant_count, control_sum, control_count)
        for omitted_bucket in range(USER_BUCKET_COUNT):
            _add_to_replicate(
                replicates[omitted_bucket],
                column,
                variant_sum - variant_buckets[omitted_bucket, SUM, column],
                variant_count - variant_buckets[omitted_bucket, COUNT, column],
                control_sum - control_buckets[omitted_bucket, SUM, column],
                control_count - control_buckets[omitted_bucket, COUNT, column],
            )
        _add_arm_dispersion(variant_buckets, column, variant_sum / variant_count, list_counts[_VARIANT], moments)
        _add_arm_dispersion(control_buckets, column, control_sum / control_count, list_counts[_CONTROL], moments)
        # w_s · y_s = Σy · n_s / (n_s + m_s)
        moments[_WEIGHTED_CONTROL_MEAN, column] += control_sum * variant_count / (variant_count + control_count)


@kernel_helper
def _add_to_replicate(
    replicate: Array, column: int, variant_sum: float, variant_count: float, control_sum: float, control_count: float
) -> None:
    """Adds one stratum's weighted difference and weight to a jackknife replicate, unless an arm is empty.

    With the arms' sums Σx and Σy: w_s · (x_s − y_s) = (Σx · m_s − Σy · n_s) / (n_s + m_s).
    """
    if variant_count and control_count:
        total_count = variant_count + control_count
        cross_difference = variant_sum * control_count - control_sum * variant_count
        replicate[_WEIGHTED_DIFFERENCE, column] += cross_difference / total_count
        replicate[_WEIGHT, column] += variant_count * control_count / total_count


@kernel_helper
def _add_arm_dispersion(buckets: Array, column: int, arm_mean: float, list_counts: Array, moments: Array) -> None:
    """Adds the between-bucket terms of a one-way ANOVA of one arm in one stratum, and the buckets' list counts.

    Over the k non-empty buckets, of which bucket b has n_b values with sum S_b:

        sum of squares     = Σ_b (S_b − n_b · arm_mean)² / n_b
        degrees of freedom = k − 1
    """
    moments[_DEGREES_OF_FREEDOM, column] -= 1
    for bucket in range(USER_BUCKET_COUNT):
        count = buckets[bucket, COUNT, column]
        if count:
            residual_sum = buckets[bucket, SUM, column] - count * arm_mean
            moments[_SUM_OF_SQUARES, column] += residual_sum * residual_sum / count
            moments[_DEGREES_OF_FREEDOM, column] += 1
            list_counts[bucket, column] += count


def estimate_differences(sums: ArmSums, variants: Array) -> Estimates:
    """Returns the estimates for the segment indices in `variants`, from their closed strata.

    The control's mean is weighted like the difference, so that the variant's mean is their sum:

        difference   = Δ
        control_mean = Σ w_s · y_s / W
        half_width   = √max(jackknife variance, independent variance) · critical value(W, effective buckets − 1)
    """
    replicates = sums.replicates[variants]
    list_counts = sums.list_counts[variants]
    moments = sums.moments[variants]
    total_weight = replicates[:, _FULL_SAMPLE, _WEIGHT]
    with np.errstate(divide="ignore", invalid="ignore"):
        replicate_differences = replicates[:, :, _WEIGHTED_DIFFERENCE] / replicates[:, :, _WEIGHT]
        difference = replicate_differences[:, _FULL_SAMPLE]
        control_mean = moments[:, _WEIGHTED_CONTROL_MEAN] / total_weight
        jackknife_variance = _estimate_jackknife_variance(replicate_differences[:, :USER_BUCKET_COUNT], difference)
        independent_variance = _estimate_independent_variance(moments, total_weight)
        standard_error = np.sqrt(np.maximum(jackknife_variance, independent_variance))
        degrees_of_freedom = _estimate_effective_bucket_count(list_counts) - 1
        half_width = standard_error * compute_critical_value(total_weight, degrees_of_freedom)
    half_width += _RELATIVE_ROUNDING_TOLERANCE * (abs(control_mean) + abs(difference))
    arm_list_counts = list_counts.sum(axis=2)
    return Estimates(difference, half_width, control_mean, arm_list_counts[:, _VARIANT], arm_list_counts[:, _CONTROL])


def _estimate_jackknife_variance(leave_one_out_differences: Array, difference: Array) -> Array:
    """Returns the delete-a-group jackknife variance of Δ, which allows for correlation among one user's lists.

    V = (1 − 1/B) · Σ_b (Δ_b − Δ)², where Δ_b is the difference with bucket b omitted from both arms.
    """
    deviations = leave_one_out_differences - difference[:, None]
    variance: Array = (deviations**2).sum(axis=1) * (1 - 1 / USER_BUCKET_COUNT)
    return variance


def _estimate_independent_variance(moments: Array, total_weight: Array) -> Array:
    """Returns the variance that Δ has if lists are independent and both arms have the same variance σ².

    V = σ² / W, where σ² is estimated by the between-bucket mean square, pooled over the arms and strata.

    This is the lower bound of the variance, because the jackknife sees no dispersion in a small arm with no click yet.
    """
    pooled_variance = moments[:, _SUM_OF_SQUARES] / moments[:, _DEGREES_OF_FREEDOM].clip(1)
    variance: Array = pooled_variance / total_weight
    return variance


def _estimate_effective_bucket_count(list_counts: Array) -> Array:
    """Returns Kish's effective number of buckets, (Σ_b n_b)² / Σ_b n_b², for the arm in which it is smaller.

    It is B for buckets of equal size, and under 4 if, for example, one bot has over half of an arm's lists.
    """
    count_by_arm = list_counts.sum(axis=2) ** 2 / (list_counts**2).sum(axis=2)
    effective_count: Array = count_by_arm.min(axis=1)
    return effective_count


def compute_critical_value(total_weight: Array, degrees_of_freedom: Array) -> Array:
    """Returns the half-width, in standard errors, of the normal-mixture confidence sequence for a t statistic.

    For f `degrees_of_freedom` and g = φ / (φ + W), the likelihood ratio of a normal mixture of effects to no effect is

        Λ(t) = √g · ((1 + t²/f) / (1 + g · t²/f))^((f + 1) / 2)

    Without an effect, Λ is a martingale. By Ville's inequality, the probability that it ever reaches 1 / ERROR_RATE
    is then at most ERROR_RATE. The solution of Λ(t) = 1 / ERROR_RATE is

        r = (ERROR_RATE² · g)^(1 / (f + 1))
        t = √(f · (1 − r) / (r − g))

    The result is infinite if f < 1, or if r ≤ g, in which case Λ stays below 1 / ERROR_RATE for every t.

    Source: Lindon, Ham, Tingley and Bojinov (2022), arXiv:2210.08589, which applies the method of mixtures of Robbins
    (1970) to the t-test. It is approximate here, because t has a clustered error; docs/comparison.md has measurements.

    >>> compute_critical_value(np.array([500, 500_000]), np.array([31, 31])).round(1).tolist()
    [3.2, 4.3]
    """
    prior_share = _PRIOR_WEIGHT / (_PRIOR_WEIGHT + total_weight)  # g
    root = (ERROR_RATE**2 * prior_share) ** (1 / (degrees_of_freedom + 1))  # r
    critical_value = np.sqrt(degrees_of_freedom * (1 - root) / (root - prior_share))
    has_solution = (degrees_of_freedom >= 1) & (root > prior_share)
    return np.where(has_solution, critical_value, np.inf)


# In the helpers below, `buckets` is [bucket, SUM or COUNT, column], and `arms` is one such array for each arm.


@kernel_helper
def _sum_buckets(buckets: Array, statistic: int, column: int) -> float:
    total = 0.0
    for bucket in range(USER_BUCKET_COUNT):
        total += buckets[bucket, statistic, column]
    return total


@kernel_helper
def _count_lists(buckets: Array) -> float:
    return _sum_buckets(buckets, COUNT, _LIST_COLUMN)


@kernel_helper
def _count_smaller_arm_lists(arms: Array) -> float:
    return min(_count_lists(arms[_VARIANT]), _count_lists(arms[_CONTROL]))


@kernel_helper
def _add_sums(total: Array, addend: Array) -> None:
    for statistic in range(2):
        for column in range(total.shape[1]):
            total[statistic, column] += addend[statistic, column]


@kernel_helper
def _add_arms(arms: Array, variant_buckets: Array, control_buckets: Array) -> None:
    for bucket in range(USER_BUCKET_COUNT):
        _add_sums(arms[_VARIANT, bucket], variant_buckets[bucket])
        _add_sums(arms[_CONTROL, bucket], control_buckets[bucket])


@kernel_helper
def _clear_buckets(buckets: Array) -> None:
    for bucket in range(USER_BUCKET_COUNT):
        for statistic in range(2):
            for column in range(buckets.shape[2]):
                buckets[bucket, statistic, column] = 0


@kernel_helper
def _clear_arms(arms: Array) -> None:
    _clear_buckets(arms[_VARIANT])
    _clear_buckets(arms[_CONTROL])
