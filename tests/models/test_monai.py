"""Imported checkpoints against MONAI itself, with every weight randomised."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from support.own_models import DEVICES, answer, error, install, randomised, scan, serve

import stillvox
from stillvox_models import schedules

pytest.importorskip("monai")
from monai.networks.nets import DiffusionModelUNet
from monai.networks.schedulers import DDIMScheduler

SMALL = {
    "in_channels": 1,
    "out_channels": 1,
    "channels": (8, 16),
    "num_res_blocks": 1,
    "attention_levels": (False, True),
    "norm_num_groups": 4,
    "num_head_channels": 8,
}
SMALL_FLAGS = "--norm-num-groups 4 --num-head-channels 8"
# For each model: MONAI's arguments, and the flags that tell what the checkpoint does not.
VARIANTS = {
    "defaults": (
        {"in_channels": 1, "out_channels": 1},
        "--norm-num-groups 32 --num-head-channels 8",
    ),
    "blocks": (
        SMALL
        | {
            "in_channels": 3,
            "out_channels": 5,
            "channels": (8, 24, 16),
            "num_res_blocks": (2, 1, 3),
            "attention_levels": (True, False, True),
            "num_head_channels": (2, 0, 16),
            "resblock_updown": True,
            "norm_eps": 0.1,
        },
        "--norm-num-groups 4 --num-head-channels 2 0 16 --norm-eps 0.1",
    ),
    "combined": (
        SMALL | {"use_combined_linear": True, "include_fc": False, "use_flash_attention": True},
        f"{SMALL_FLAGS} --no-include-fc",
    ),
    "classes": (SMALL | {"num_class_embeds": 3}, f"{SMALL_FLAGS} --class-label 2"),
    "odd": (
        SMALL
        | {
            "channels": (9,),
            "attention_levels": (False,),
            "norm_num_groups": 3,
            "num_head_channels": 3,
        },
        "--norm-num-groups 3 --num-head-channels 3",
    ),
}
PREDICTIONS = {
    "epsilon": "linear_beta",
    "v_prediction": "cosine",
    "sample": "scaled_linear_beta",
}


def monai_unet(seed=0, **arguments):
    return randomised(DiffusionModelUNet(**{"spatial_dims": 3, **arguments}), seed)


@pytest.fixture(scope="module")
def imported(tmp_path_factory):
    folder, file = tmp_path_factory.mktemp("models"), tmp_path_factory.mktemp("in") / "unet.pt"
    networks = {}
    for name, (arguments, flags) in VARIANTS.items():
        networks[name] = monai_unet(**arguments)
        torch.save(networks[name].state_dict(), file)
        maps = f"--map out:{arguments['out_channels']}"
        install("monai", file, folder / name, f"{flags} {maps} --unscaled --sigma-gain 1")

    networks["small"] = monai_unet(**SMALL)
    torch.save(networks["small"].state_dict(), file)
    for prediction, schedule in PREDICTIONS.items():
        flags = f"--prediction {prediction} --schedule {schedule} --range -1 1"
        install("monai", file, folder / prediction, f"{SMALL_FLAGS} {flags}")
    return folder, networks


@pytest.fixture(scope="module", params=DEVICES)
def served(request, bin_dir, imported):
    """A client, and the error to allow: a GPU computes in float16."""
    with serve(bin_dir, imported[0], request.param) as server:
        yield stillvox.Client(server.address), 2e-5 if request.param == "cpu" else 3e-2


@pytest.mark.parametrize("name", VARIANTS)
def test_the_server_computes_what_monai_does(served, imported, name):
    (client, tolerance), network = served, imported[1][name]
    labels = {"class_labels": torch.tensor([2])} if name == "classes" else {}
    for shape, timestep in ((16, 24, 8), 37), ((13, 10, 1), 640.5):
        image = scan(network.in_channels, *shape)
        expected = answer(
            lambda x, t: network(x, t, **labels),
            image,
            timestep,
            multiple=2 ** (len(network.block_out_channels) - 1),
        )
        actual = client.denoise(image, channel_axis=0, model=name, sigma=timestep)
        assert error(actual, expected) < tolerance


@pytest.mark.parametrize("prediction", PREDICTIONS)
def test_denoising_is_the_clean_image_of_monais_scheduler(served, imported, prediction):
    (client, tolerance), step = served, 120
    scheduler = DDIMScheduler(
        schedule=PREDICTIONS[prediction], prediction_type=prediction, clip_sample=False
    )
    clean, noise = torch.from_numpy(2 * scan(1, 1, 12, 10, 8) - 1), torch.randn(1, 1, 12, 10, 8)
    noisy = scheduler.add_noise(clean, noise, torch.tensor([step]))
    with torch.no_grad():
        _, expected = scheduler.step(imported[1]["small"](noisy, torch.tensor([step])), step, noisy)

    # The same image as a scanner would give it: bright tissue at 800, plus noise.
    kept = float(scheduler.alphas_cumprod[step])
    image, sigma = 400 * (noisy[0, 0].numpy() / kept**0.5 + 1), 400 * (1 / kept - 1) ** 0.5
    actual = client.denoise(image, model=prediction, sigma=sigma, intensity_scale=800)
    # MONAI's float32 schedule moves the timestep a little.
    assert error(actual / 400 - 1, expected[0, 0].numpy()) < max(tolerance, 1e-3)
    with pytest.raises(stillvox.StillvoxError, match="cannot estimate the noise level"):
        client.denoise(image, model=prediction)


@pytest.mark.parametrize("name", schedules.NAMES)
def test_a_schedule_is_monais(name):
    betas = {} if name == "cosine" else {"beta_start": 5e-4, "beta_end": 0.03}
    kept = DDIMScheduler(400, name, **betas).alphas_cumprod.double().numpy()
    sigmas = np.array(schedules.sigmas(name, 400, 5e-4, 0.03))
    np.testing.assert_allclose(1 / (1 + sigmas**2), kept, rtol=1e-3)
    np.testing.assert_allclose(sigmas, (1 / kept - 1) ** 0.5, rtol=1e-3)


DENOISER = f"{SMALL_FLAGS} --prediction epsilon --schedule linear_beta"


def test_the_network_is_found_in_any_wrapping(tmp_path):
    def weights(name, content, flags=""):
        (save_file if name.endswith("safetensors") else torch.save)(content, tmp_path / name)
        folder = install("monai", tmp_path / name, tmp_path / f"{name}-out", f"{DENOISER} {flags}")
        return (folder / "weights.safetensors").read_bytes()

    state, other = (monai_unet(seed, **SMALL).state_dict() for seed in (0, 1))
    plain = weights("plain.pt", state)
    assert weights("plain.safetensors", state) == plain
    wrapped = {f"module.{name}": value for name, value in state.items()}
    assert weights("nested.ckpt", {"epoch": 3, "state_dict": wrapped, "lr": torch.ones(1)}) == plain
    assert weights("two.pt", {"model": other, "ema": state}, "--prefix ema") == plain
    assert weights("other.pt", {"model": other, "ema": state}, "--prefix model") != plain
    with pytest.raises(SystemExit, match="under 'model', 'ema'; choose one with --prefix"):
        weights("ambiguous.pt", {"model": other, "ema": state})


def test_the_advice_on_monai_generative_leaves_out_its_untrained_projection(tmp_path):
    def weights(name, state, flags="--no-include-fc"):
        torch.save(state, tmp_path / f"{name}.pt")
        folder = install("monai", tmp_path / f"{name}.pt", tmp_path / name, f"{DENOISER} {flags}")
        return (folder / "weights.safetensors").read_bytes()

    # Generative computes what this network does, and stores a projection besides.
    trained = monai_unet(**SMALL, include_fc=False).state_dict()
    old = {}
    for name, value in (monai_unet(1, **SMALL).state_dict() | trained).items():
        name = name.replace(".attn.out_proj.", ".proj_attn.").replace(".attn.", ".")
        old[name.replace(".postconv.", ".conv.")] = value
    with pytest.raises(SystemExit, match=r"include_fc=False.*--no-include-fc"):
        weights("old", old)
    expected = weights("expected", trained)
    for include_fc in False, True:
        network = monai_unet(2, **SMALL, include_fc=include_fc)
        network.load_old_state_dict(dict(old))
        assert weights(f"with-{include_fc}", network.state_dict()) == expected
    assert weights("projected", network.state_dict(), "") != expected


def small(change=lambda state: None, **arguments):
    def make():
        state = monai_unet(**SMALL | arguments).state_dict()
        change(state)
        return state

    return make


SKIP = "up_blocks.1.resnets.0.skip_connection.conv.weight"
KEY = "middle_block.attention.attn.to_k.bias"
REFUSED = {
    f"tensor {KEY} is missing": small(lambda state: state.pop(KEY)),
    f"tensor {SKIP} is [8, 3], but must be [8, 24, 1, 1, 1]": small(
        lambda state: state.update({SKIP: torch.zeros(8, 3)})
    ),
    f"tensor {KEY} has a value that is not finite": small(lambda s: s[KEY].fill_(torch.inf)),
    "tensor extra has no place": small(lambda state: state.update(extra=torch.zeros(1))),
    "tensor conv_in.conv.weight is missing": lambda: torch.nn.Linear(2, 2).state_dict(),
    "a 3D network's has five axes": small(spatial_dims=2),
    "cross-attention": small(with_conditioning=True, cross_attention_dim=4),
    "give --class-label from 0 to 2": small(num_class_embeds=3),
    "give --no-include-fc": small(include_fc=False),
    "takes 1 channel(s) and returns 2": small(out_channels=2),
    "--num-head-channels 8 does not divide 12": small(channels=(8, 12), num_head_channels=4),
    "--norm-num-groups 4 does not divide 6": small(channels=(6, 16), norm_num_groups=2),
    "objects that only its own code can build": lambda: torch.nn.Linear(2, 2),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_checkpoint_that_cannot_be_served_is_refused_by_name(tmp_path, message):
    torch.save(REFUSED[message](), tmp_path / "unet.pt")
    with pytest.raises(SystemExit) as refusal:
        install("monai", tmp_path / "unet.pt", tmp_path / "out", DENOISER)
    assert "unet.pt" in str(refusal.value)
    assert message in str(refusal.value)
    assert not (tmp_path / "out").exists()


def test_the_command_makes_a_folder_that_is_served(bin_dir, tmp_path):
    torch.save(small()(), tmp_path / "unet.pt")
    command = [sys.executable, "-m", "stillvox_models.import_model", "monai"]
    paths = tmp_path / "unet.pt", tmp_path / "models/ddpm"
    subprocess.run([*command, *paths, *DENOISER.split()], check=True)
    assert [path.name for path in paths[1].parent.iterdir()] == ["ddpm"]
    listing = [bin_dir / "stillvox", "models", "--models", tmp_path / "models"]
    row = subprocess.run(listing, capture_output=True, text=True, check=True).stdout.split("\n")[1]
    outputs = "denoised,residual,sigma,mask"
    assert row.split() == ["ddpm", "1", "yes", "1", "required", outputs, "none"]
