"""Patches the models of a transformers or TRL trainer, and replaces the heads that TRL adds."""

from hotops._patch._trainer._models import is_trainer, patch_trainer, unpatch_model, unpatch_trainer

__all__ = ["is_trainer", "patch_trainer", "unpatch_model", "unpatch_trainer"]
