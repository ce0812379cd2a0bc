"""A scenario for each method: the demo, shortened."""

from benchmarks.compare.scenario import Scenario

# The third task has two old ones to profile. Buffers are small enough to overflow, and for views to be stored.
SHORT = "data.classes=6 tasks.count=3 training.rounds=3 report.html=false"
REPLAY = "buffer_size=32 replay_views=2"
SYNTHESIS = f"{REPLAY} synthesis.steps=2 synthesis.reference_steps=2 synthesis.batch_size=32"
SHORT_OPTIONS = {
    "can": f"{SYNTHESIS} synthesis.rounds=3 profile_steps=5",
    "can-plus": f"{SYNTHESIS} synthesis.rounds=3 profile_steps=5",
    "fot": "sketch_factor=0.25",
    "cfed": "public_size=64 server_epochs=1",
    "target": f"{SYNTHESIS} synthesis.rounds=3",
    "lander": f"{SYNTHESIS} synthesis.rounds=4",  # Its adversary starts late.
    "dddr": REPLAY,
    "mfcl": "synthesis.steps=4 synthesis.batch_size=32",
    "fedcil": "gan_width=32 gan_batch_size=8",
    "cache": "buffer_size=32",
    "re-fed": "buffer_size=32",
    "sr-fdil": "buffer_size=32 gan_rounds=2 gan_steps=2",
    "glfc": "buffer_size=32 rebuild_steps=2 perturbation_steps=2",
}
STAND_IN_OPTIONS = {
    "lander": "text_encoder={text_encoder}",
    "dddr": (
        "diffusion_model={diffusion_model} diffusion_size=8 projection_width=8 replay_batch_size=8 inversion_rounds=2 "
        "inversion_steps=1 inversion_batch_size=2 images_per_class=6 added_per_class=2 sampling_steps=2"
    ),
}


def method_scenario(method: str, *, whole: bool) -> Scenario:
    """Return the demo with this method, shortened unless it is wanted ``whole``."""
    settings = f"method.name={method}" if whole else f"{SHORT} {short_method(method)}"
    return Scenario(method, [f"run {settings} {_as_settings(STAND_IN_OPTIONS.get(method, ''))}"])


def short_method(method: str) -> str:
    """Return the settings that choose a method and make its own work short."""
    return f"method.name={method} {_as_settings(SHORT_OPTIONS.get(method, ''))}"


def _as_settings(options: str) -> str:
    return " ".join(f"method.{each}" for each in options.split())
