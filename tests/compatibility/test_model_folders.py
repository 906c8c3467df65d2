"""A release's model folders open unchanged, and give what they gave in that release."""

import numpy as np
import pytest


@pytest.mark.parametrize("client", ["the release's client", "today's client"])
def test_the_results_are_the_releases(release, server_of_old_models, root, client, tmp_path):
    models = {name.split()[0] for name in release.results}
    assert models >= {"default", "monai", "unet", "torchscript", "aotinductor"}
    tree = root if client == "today's client" else release.folder
    results = release.run_jobs(tree, server_of_old_models, models, tmp_path)
    for name, expected in release.results.items():
        # Another processor rounds differently. Images here reach 700, with a sigma of 30.
        tolerance = 1e-4 * np.abs(expected).max()
        np.testing.assert_allclose(
            results[name], expected, rtol=0, atol=tolerance, err_msg=name, strict=True
        )
