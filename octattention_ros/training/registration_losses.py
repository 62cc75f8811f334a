"""Each registration network with its loss.

A batch is (batch, 2, n, 6) aligned pairs of positions and normals, in units of the point spacing.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, normalize

from octattention_ros.registration.learned.dcp import Dcp
from octattention_ros.registration.learned.deepvcp import DeepVcp
from octattention_ros.registration.learned.hybrid import HYBRID_FEATURE_WIDTH, Hybrid
from octattention_ros.registration.learned.l3net import (
    L3Net,
    compute_expected_offsets,
    compute_yaw_pivot,
)
from octattention_ros.registration.learned.layers.cloud_tensors import (
    compute_pairwise_distances,
    transform_cloud,
)
from octattention_ros.registration.learned.layers.features import FeatureCloud
from octattention_ros.registration.learned.layers.matching import (
    SimilarityHead,
    compute_soft_matches,
)
from octattention_ros.registration.learned.tensor_names import RegistrationNetwork

SEQUENCE_LENGTH = 4  # sweeps in a training sequence of L3-Net's recurrent smoother
_MATCH_RADIUS = 1.2  # point spacings within which two points correspond
_QUERY_COUNT = 512  # source points in the hybrid method's descriptor loss


class TrainableDeepVcp(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = DeepVcp()

    def forward(self, pairs: Tensor, progress: float) -> Tensor:
        """Return the L1 error of the virtual points and of the solved pose, in search radii."""
        source, target = _augment_pairs(pairs)
        search_radius = _sample_search_radii(source)
        error = (
            search_radius[:, 0]
            * _sample_uniform(source, 1, 0.2, 1)
            * _sample_uniform(source, 6, -1, 1)
        )
        initial_pose = _create_poses(
            error[:, :3] / (2 * compute_yaw_pivot(source)[1][:, 0]), error[:, 3:]
        )
        patches = self.layers.extract_patches(source, count=96)
        matches, weights = self.layers(
            patches, self.layers.features(target)[0], initial_pose, search_radius
        )
        offsets = matches - patches.centres
        residuals = (
            0.3 * offsets.abs() + _fit_rigid_offsets(patches.centres, offsets, weights).abs()
        )
        return (residuals / search_radius).mean()


class TrainableL3Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = L3Net()

    def forward(self, pairs: Tensor, progress: float) -> Tensor:
        """Return the L1 error of the offsets before and after smoothing, in search radii."""
        source, target = _augment_pairs(pairs)
        search_radius = _sample_search_radii(source)
        # The smoother's only input is probabilities, so unrelated sweeps can form a sequence.
        drift = _sample_uniform(source, 3, -1, 1)[::SEQUENCE_LENGTH]
        drift = drift.repeat_interleave(SEQUENCE_LENGTH, 0)[: len(search_radius)]
        jitter_weight = _sample_uniform(source, 1, 0, 1) ** 6
        offsets = drift.lerp(
            _sample_uniform(source, 3, -1, 1), jitter_weight
        )  # (batch, 3) x, y, yaw

        keypoints = self.layers.select_keypoints(source, count=384)
        pivot, lever_arm = compute_yaw_pivot(keypoints.cloud)
        x, y, arc_length = (-search_radius[:, 0] * offsets).unbind(-1)
        zero, z = torch.zeros_like(x), 0.05 * torch.randn_like(x)
        rotation = torch.stack([zero, zero, arc_length / lever_arm.flatten()], -1)
        keypoints = keypoints.transform(_create_poses(0 * rotation, -pivot[:, 0]))
        keypoints = keypoints.transform(
            _create_poses(rotation, pivot[:, 0] + torch.stack([x, y, z], -1))
        )
        logits = self.layers(keypoints, self.layers.features(target)[0], search_radius)
        loss = (compute_expected_offsets(logits) - offsets).abs().mean()

        # Mask a quarter of the axes, as a corridor does, so that only the recurrent state has them.
        masked_logits = logits.detach() * (_sample_uniform(source, 3, 0, 1) > 0.25)[..., None]
        state, stop_index = None, len(masked_logits) // SEQUENCE_LENGTH * SEQUENCE_LENGTH
        for sweep_index in range(SEQUENCE_LENGTH):
            rows = slice(sweep_index, stop_index, SEQUENCE_LENGTH)
            smoothed_logits, state = self.layers.smooth_logits(masked_logits[rows], state)
            residuals = compute_expected_offsets(smoothed_logits) - offsets[rows]
            loss = loss + residuals.abs().mean() / SEQUENCE_LENGTH
        return loss


class TrainableDcp(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = Dcp()

    def forward(self, pairs: Tensor, progress: float) -> Tensor:
        """Return the cross-entropy of the true nearest point plus the soft match's L1 error."""
        source, target = _augment_pairs(pairs)
        centroid = target[..., :3].mean(1)
        source, target = (
            transform_cloud(cloud, _create_poses(0 * centroid, -centroid))
            for cloud in (source, target)
        )
        # Favour small errors, since every iteration after the first starts from one.
        error = _sample_uniform(source, 1, 0, 1) ** 1.5
        rotation = normalize(torch.randn_like(centroid), dim=-1) * error * math.radians(90)
        translation = torch.randn_like(centroid) * (0.5 + 3 * error)
        logits = self.layers(transform_cloud(source, _create_poses(rotation, translation)), target)
        distances, nearest_indices = compute_pairwise_distances(source, target).min(
            -1, keepdim=True
        )
        cross_entropy = -logits.log_softmax(-1).gather(-1, nearest_indices)
        residuals = compute_soft_matches(logits, target[..., :3])[0] - source[..., :3]
        losses = cross_entropy + residuals.abs().sum(-1, keepdim=True) / 4
        return _compute_masked_mean(losses, distances < _MATCH_RADIUS)


class TrainableHybrid(RegistrationNetwork):
    def __init__(self) -> None:
        super().__init__()
        self.layers = Hybrid()
        self.similarity_head = SimilarityHead(HYBRID_FEATURE_WIDTH)

    def forward(self, pairs: Tensor, progress: float) -> Tensor:
        """Return the sum of the descriptor, saliency and keypoint matching losses.

        The target of a point's saliency is whether its descriptor matches correctly.
        """
        source, target = _augment_pairs(pairs)
        tilt = torch.randn_like(source[:, 0, :3]) * 0.25 * _sample_uniform(source, 1, 0, 1) ** 2
        pose = _create_poses(tilt, 0 * tilt)
        feature_cloud, saliency, keypoints = self.layers.extract_features(
            torch.cat([transform_cloud(source, pose), target])
        )
        source_keypoints, target_keypoints = (
            FeatureCloud(*fields)
            for fields in zip(*(field.chunk(2) for field in keypoints), strict=True)
        )

        source_features, target_features = feature_cloud.features.chunk(2)
        # The points are in random order, so the first ones are a random sample.
        logits = self.similarity_head(source_features[:, :_QUERY_COUNT], target_features)
        distances = compute_pairwise_distances(source[:, :_QUERY_COUNT], target)
        is_matched = distances.gather(-1, logits.argmax(-1, keepdim=True)) < 1.5 * _MATCH_RADIUS
        loss = _compute_matching_loss(logits, distances) + binary_cross_entropy_with_logits(
            saliency[: len(source), :_QUERY_COUNT], is_matched.float()
        )

        logits = self.layers(source_keypoints, target_keypoints)
        distances = compute_pairwise_distances(
            source_keypoints.cloud, transform_cloud(target_keypoints.cloud, pose)
        )
        forward_loss = _compute_matching_loss(logits, distances)
        return loss + (forward_loss + _compute_matching_loss(logits.mT, distances.mT)) / 2


def _fit_rigid_offsets(points: Tensor, offsets: Tensor, weights: Tensor) -> Tensor:
    """Return the (batch, n, 3) `offsets` of `points` projected onto a weighted rigid motion.

    This linearises `solve_rigid_transform`, whose SVD would synchronise the host with a GPU.
    """
    arms = points - (weights * points).sum(1, keepdim=True)
    identity, scatter = torch.eye(3, device=points.device), (weights * arms).mT @ arms
    inertia = (1 + scatter.diagonal(0, 1, 2).sum(1))[:, None, None] * identity - scatter
    adjugate = torch.linalg.cross(inertia.roll(-1, 1), inertia.roll(-2, 1))
    inverse = adjugate / (adjugate * inertia).sum(2, keepdim=True)
    rotation = (weights * torch.linalg.cross(arms, offsets)).sum(1, keepdim=True) @ inverse
    translation = (weights * offsets).sum(1, keepdim=True)
    return translation + torch.linalg.cross(rotation.expand_as(arms), arms)


def _compute_matching_loss(logits: Tensor, distances: Tensor) -> Tensor:
    """Return the negative log-likelihood of a match within `_MATCH_RADIUS`.

    `logits` and `distances` are (batch, n, m). Rows without such a match are excluded.
    """
    is_match = distances < _MATCH_RADIUS
    match_logits = logits.masked_fill(~is_match, -1e4).logsumexp(-1)
    return _compute_masked_mean(logits.logsumexp(-1) - match_logits, is_match.any(-1))


def _compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    return (values * mask).sum() / mask.sum().clamp(min=1)


def _sample_uniform(batch: Tensor, count: int, low: float, high: float) -> Tensor:
    """Sample (len(batch), count) values in [low, high), with the dtype and device of `batch`."""
    return batch.new_empty(len(batch), count).uniform_(low, high)


def _sample_search_radii(batch: Tensor) -> Tensor:
    """Sample (len(batch), 1, 1) log-uniform search radii of 0.15 to 1.8 point spacings."""
    return _sample_uniform(batch, 1, math.log(0.15), math.log(1.8)).exp()[..., None]


def _create_poses(rotation_vectors: Tensor, translations: Tensor) -> Tensor:
    """Return (batch, 3, 4) poses from two (batch, 3) tensors, by Rodrigues' formula."""
    identity = torch.eye(3, device=rotation_vectors.device).expand(len(rotation_vectors), 3, 3)
    axes = normalize(rotation_vectors, dim=-1)[:, None].expand_as(identity)
    skew = torch.linalg.cross(identity, axes)
    angle = rotation_vectors.norm(dim=-1)[:, None, None]
    rotation = identity + angle.sin() * skew + (1 - angle.cos()) * skew @ skew
    return torch.cat([rotation, translations[..., None]], -1)


def _augment_pairs(pairs: Tensor) -> tuple[Tensor, Tensor]:
    """Return (batch, n, 6) source and target clouds of `pairs`, swapped at random.

    Both clouds of a pair get the same random scale, mirroring and rotation.
    """
    keep_order = _sample_uniform(pairs, 1, 0, 1)[..., None, None] < 0.5
    clouds = torch.where(keep_order, pairs, pairs.flip(1)).flatten(1, 2)
    scale = _sample_uniform(clouds, 3, -0.2, 0.2).exp()[:, None]
    scale[..., 0] *= 2 * _sample_uniform(clouds, 1, 0, 1).round() - 1
    normals = normalize(clouds[..., 3:] / scale, dim=-1)
    clouds = torch.cat([clouds[..., :3] * scale, normals], -1)
    tilt = torch.randn_like(clouds[:, 0, :3]) * 0.4 * _sample_uniform(clouds, 1, 0, 1) ** 4
    heading = nn.functional.pad(_sample_uniform(clouds, 1, -math.pi, math.pi), (2, 0))
    clouds = transform_cloud(clouds, _create_poses(tilt, 0 * tilt))
    source, target = transform_cloud(clouds, _create_poses(heading, 0 * tilt)).chunk(2, 1)
    return source, target
