"""DDDR's frozen diffusion model, prompted with a learnt embedding in place of a word."""

from functools import partial
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from can_flower.config import Count, Fixed, Section
from can_flower.imports import require_extra
from can_flower.messages import Bundle
from can_flower.messages.exchange import Exchange, Expected, Layout, Reveals
from can_flower.models.hub import load_pretrained, require_vocabulary

FIRST_WORD = "sculpture"
TEMPLATES = ("a photo of a", "a picture of a", "a close-up photo of a", "a cropped photo of the", "a good photo of a")
"""Each ends where the class's embedding goes."""
PROJECTION_LENGTH = 256


class DiffusionOptions(Section):
    diffusion_model: str = "stable-diffusion-v1-5/stable-diffusion-v1-5"
    """Its name on huggingface.co, or a folder's absolute path, with safetensors weights."""
    diffusion_size: Annotated[int, Field(ge=8, le=1024, multiple_of=8)] = 256
    """The side of the images that the diffusion model sees and makes."""
    projection_width: Fixed[Count] = 4096
    """The hidden width of the contrastive head."""


class Embeddings(Exchange):
    """The table of the task's classes after a site's steps of inversion, with zeros for the classes that it lacks."""

    name = "inversion"
    combine = "sum"
    reveals = Reveals.IMAGE_LIKENESS
    with_model = False

    embeddings: Bundle

    def layout(self) -> Layout:
        shape = self.embeddings.tensors()["table"].shape
        return {"table": Expected(shape), "held": Expected(shape[:1], torch.uint8, 0, 1)}


def projection_head(width: int, options: DiffusionOptions) -> nn.Sequential:
    """Build the network that maps features to the space of the contrastive loss."""
    hidden = options.projection_width
    return nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, PROJECTION_LENGTH))


class Diffusion:
    """A text-to-image model in the layout of Stable Diffusion. Images are channels last, from 0 to 255."""

    def __init__(self, options: DiffusionOptions, device: torch.device) -> None:
        require_extra("diffusers", "diffusion")
        import diffusers
        import transformers

        for library in (diffusers, transformers):
            library.utils.logging.set_verbosity_error()
            library.utils.logging.disable_progress_bar()

        unfiltered = {"safety_checker": None, "requires_safety_checker": False}
        load = partial(diffusers.StableDiffusionPipeline.from_pretrained, use_safetensors=True, **unfiltered)
        with torch.random.fork_rng(devices=[]):
            pipeline = load_pretrained(
                load, options.diffusion_model, "method.diffusion_model", lambda each: require_vocabulary(each.tokenizer)
            )
            self.pipeline = pipeline.to(device)
        self.pipeline.scheduler = diffusers.DDIMScheduler.from_config(self.pipeline.scheduler.config)
        self.pipeline.set_progress_bar_config(disable=True)
        self.size = options.diffusion_size
        self.device = device
        for network in (self.pipeline.text_encoder, self.pipeline.vae, self.pipeline.unet):
            network.eval().requires_grad_(False)

    def first_embedding(self) -> Tensor:
        """Return the embedding of ``FIRST_WORD``, from which each class's inversion starts."""
        tokens = self.pipeline.tokenizer(FIRST_WORD, add_special_tokens=False, return_tensors="pt").input_ids
        return self.pipeline.text_encoder.get_input_embeddings()(tokens[0].to(self.device)).mean(0)

    def encode(self, templates: list[str], embeddings: Tensor) -> Tensor:
        """Return the text encoder's output for each template, with its embedding appended as the last word."""
        tokenizer = self.pipeline.tokenizer
        encoder = self.pipeline.text_encoder
        tokens = tokenizer([f"{each} *" for each in templates], padding="max_length", return_tensors="pt")
        placeholders = tokens.attention_mask.sum(1) - 2  # The "*" comes just before the end token.
        slots = functional.one_hot(placeholders, tokens.input_ids.shape[1]).to(self.device).bool()
        with encoder.get_input_embeddings().register_forward_hook(
            lambda _, __, words: torch.where(slots[..., None], embeddings[:, None], words)
        ):
            return encoder(tokens.input_ids.to(self.device))[0]

    def denoising_loss(self, pixels: Tensor, embeddings: Tensor, random: torch.Generator) -> Tensor:
        """Return ‖ε − ε_θ(noised latent, timestep, prompt)‖², with a random template for each image."""
        vae = self.pipeline.vae
        scheduler = self.pipeline.scheduler
        count = len(pixels)
        images = functional.interpolate(pixels.permute(0, 3, 1, 2) / 127.5 - 1, (self.size, self.size), mode="bicubic")
        latents = vae.encode(images.clamp(-1, 1)).latent_dist.sample(random) * vae.config.scaling_factor
        noise = torch.randn(latents.shape, generator=random, device=self.device)
        steps = torch.randint(scheduler.config.num_train_timesteps, (count,), generator=random, device=self.device)
        templates = torch.randint(len(TEMPLATES), (count,), generator=random, device=self.device)
        prompts = self.encode([TEMPLATES[index] for index in templates.tolist()], embeddings)
        prediction = self.pipeline.unet(scheduler.add_noise(latents, noise, steps), steps, prompts).sample
        by_velocity = scheduler.config.prediction_type == "v_prediction"
        return functional.mse_loss(prediction, scheduler.get_velocity(latents, noise, steps) if by_velocity else noise)

    @torch.no_grad()
    def generate(self, embeddings: Tensor, steps: int, guidance: float, random: torch.Generator) -> Tensor:
        """Generate one image for each embedding, by DDIM with η = 0."""
        prompts = self.encode(["a photo of"] * len(embeddings), embeddings.to(self.device))
        sampling = {"num_inference_steps": steps, "guidance_scale": guidance, "generator": random, "output_type": "pt"}
        images = self.pipeline(prompt_embeds=prompts, height=self.size, width=self.size, **sampling).images
        return (255 * images).round().byte().permute(0, 2, 3, 1).cpu().contiguous()
