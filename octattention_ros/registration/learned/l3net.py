"""L3-Net (Lu et al., 2019): a cost volume over x, y and yaw, smoothed over a sequence."""

import numpy as np
import torch
from torch import Tensor, nn

from octattention_ros.registration.learned.layers.cloud_tensors import (
    compute_mean_spacing,
    gather_rows,
    pose_to_tensor,
    surface_to_tensor,
)
from octattention_ros.registration.learned.layers.cost_volume import CostVolume
from octattention_ros.registration.learned.layers.features import (
    FeatureCloud,
    FeatureExtractor,
    create_mlp,
)
from octattention_ros.registration.learned.layers.keypoints import select_salient_points
from octattention_ros.registration.learned.layers.pyramid import build_pyramid
from octattention_ros.registration.learned.tensor_names import RegistrationNetwork
from octattention_ros.registration.poses import create_transform
from octattention_ros.registration.surface import Surface

_FEATURE_WIDTH, _GRID_SIZE, _KEYPOINT_COUNT, _HIDDEN_STATE_SIZE = 32, 7, 1024, 32
_COARSE_SEARCH_RADII = 1.5, 1.5, 1.0, 0.5
_FINE_SEARCH_RADII = 0.7, 0.3, 0.15
_LOGIT_SCALE = 8.0  # from a mean score to a logit


class L3Net(RegistrationNetwork):
    """Corrects x, y and yaw of an initial transform."""

    def __init__(self) -> None:
        super().__init__()
        self.features = FeatureExtractor(_FEATURE_WIDTH, (1, 1))
        self.cost_volume = CostVolume(_FEATURE_WIDTH, _GRID_SIZE)
        self.point_weight_head = create_mlp(_FEATURE_WIDTH, _FEATURE_WIDTH, 1)
        self.recurrent = nn.GRUCell(_GRID_SIZE, _HIDDEN_STATE_SIZE)
        self.prior = nn.Linear(_HIDDEN_STATE_SIZE, _GRID_SIZE)

    def select_keypoints(self, cloud: Tensor, count: int = _KEYPOINT_COUNT) -> FeatureCloud:
        """Select `count` keypoints on vertical surfaces, which constrain x, y and yaw."""
        feature_cloud, neighbour_indices = self.features(cloud)
        verticality = gather_rows(1 - cloud[..., 5:].square(), neighbour_indices[..., :4]).mean(2)
        return feature_cloud.select_points(
            select_salient_points(verticality, neighbour_indices, count, suppression_penalty=0.05)
        )

    def forward(self, source: FeatureCloud, target: FeatureCloud, search_radius: Tensor) -> Tensor:
        """Return (batch, 3, grid size) logits of the x, y and yaw offsets in ±`search_radius`."""
        pivot, lever_arm = compute_yaw_pivot(source.cloud)
        x, y, _ = ((source.cloud[..., :3] - pivot) / lever_arm).unbind(-1)
        zero, one = torch.zeros_like(x), torch.ones_like(x)
        motions = torch.stack([one, zero, -y, zero, one, x, zero, zero, zero], -1)
        volumes = self.cost_volume(source, target, motions.unflatten(-1, (3, 3)), search_radius)
        volume = _LOGIT_SCALE * (volumes * self.point_weight_head(source.features).softmax(1)).sum(
            1
        )
        cube = self.cost_volume.regularise(volume).unflatten(1, (_GRID_SIZE,) * 3)
        return torch.stack(
            [cube.logsumexp(other_axes) for other_axes in ((2, 3), (1, 3), (1, 2))], 1
        )

    def smooth_logits(self, logits: Tensor, hidden_state: Tensor | None) -> tuple[Tensor, Tensor]:
        """Add the recurrent prior from earlier sweeps to `logits`; also return the new state."""
        hidden_state = self.recurrent(
            _GRID_SIZE * logits.softmax(-1).flatten(0, 1) - 1, hidden_state
        )
        return logits + _LOGIT_SCALE * self.prior(hidden_state).view_as(logits), hidden_state

    def align(self, source: Surface, target: Surface, transform: np.ndarray) -> np.ndarray:
        """Refine the (4, 4) `transform` of a single sweep."""
        return self.track_sweep(source, target, transform, None)[0]

    def track_sweep(
        self, source: Surface, target: Surface, transform: np.ndarray, hidden_state: Tensor | None
    ) -> tuple[np.ndarray, Tensor | None]:
        """Refine `transform` for one sweep of a sequence; also return the new `hidden_state`.

        Only the first cost volume measures the error of the initial transform, so only it is
        smoothed.
        """
        levels = [(*pair, _COARSE_SEARCH_RADII) for pair in build_pyramid(source, target)]
        is_first = True
        for moving, fixed, search_radii in [*levels, (source, target, _FINE_SEARCH_RADII)]:
            spacing = compute_mean_spacing(moving, fixed)
            keypoints = self.select_keypoints(surface_to_tensor(moving, spacing))
            feature_cloud, _ = self.features(surface_to_tensor(fixed, spacing))
            for search_radius in search_radii:
                transformed_keypoints = keypoints.transform(pose_to_tensor(transform, spacing))
                logits = self(
                    transformed_keypoints, feature_cloud, torch.full((1, 1, 1), search_radius)
                )
                if is_first:
                    (logits, hidden_state) = self.smooth_logits(logits, hidden_state)
                    is_first = False
                x, y, yaw_arc = (spacing * search_radius * compute_expected_offsets(logits))[
                    0
                ].tolist()
                pivot, lever_arm = (
                    spacing * tensor.flatten().numpy()
                    for tensor in compute_yaw_pivot(transformed_keypoints.cloud)
                )
                correction = create_transform(
                    (0, 0, yaw_arc / lever_arm[0]), np.add(pivot, (x, y, 0))
                )
                transform = correction @ create_transform(translation=-pivot) @ transform
        return transform, hidden_state


def compute_yaw_pivot(cloud: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (batch, 1, 3) yaw pivot and the (batch, 1, 1) radius that converts yaw to arc."""
    pivot = cloud[..., :3].mean(1, keepdim=True)
    squared_radii = (cloud[..., :3] - pivot)[..., :2].square().sum(-1, keepdim=True)
    return pivot, squared_radii.mean(1, keepdim=True).sqrt().clamp(min=1)


def compute_expected_offsets(logits: Tensor) -> Tensor:
    """Return the (batch, 3) expected offsets, in -1..1, under the softmax of `logits`."""
    return logits.softmax(-1) @ torch.linspace(-1, 1, _GRID_SIZE, device=logits.device)
