"""The config that a command line asks for."""

import secrets
from argparse import Namespace
from pathlib import Path

from detectron2.config import CfgNode

from ismt.config_files import apply_overrides, load_config, stored_config
from ismt.deploy.inference import choose_device
from ismt.engine.recipe import base_recipe
from ismt.errors import UserError
from ismt.storage.run_folder import RunFolder, find_model
from ismt.storage.weight_files import locate_weights, read_weights

NO_MODEL = "--eval-only needs a trained model. Add --weights RUN, or MODEL.WEIGHTS RUN/model_final.pth."


def training_config(args: Namespace) -> tuple[CfgNode, bool]:
    """The config, and whether it is a base recipe, whose sizes are still to be fitted to the device and the data."""
    given = given_config(args)
    given.MODEL.WEIGHTS = model_file(given.MODEL.WEIGHTS)
    if args.config_file:
        return given, False
    overrides = [*args.opts, "OUTPUT_DIR", given.OUTPUT_DIR]
    if "MODEL.WEIGHTS" in args.opts[::2]:
        overrides += ["MODEL.WEIGHTS", given.MODEL.WEIGHTS]
    if args.resume and RunFolder(given.OUTPUT_DIR).steps():
        return load_config(Path(given.OUTPUT_DIR) / "config.yaml", overrides), False
    if not given.DATASETS.TRAIN:
        nothing = f"{given.OUTPUT_DIR} holds no run to resume. Name one with --output RUN, or start one. "
        raise UserError(nothing * args.resume + "Pass --labeled PATH and --unlabeled FOLDER, or --config-file FILE.")
    recipe = base_recipe(gpu=choose_device(given.MODEL.DEVICE).type == "cuda")
    return load_config(recipe, ["DATASETS.HOLD_OUT", "0.15", *overrides]), True


def evaluation_config(args: Namespace) -> CfgNode:
    """With no config file, a model is evaluated by the config that it carries."""
    given = given_config(args)
    weights = trained_weights(given, args)
    file = {} if args.config_file else read_weights(locate_weights(weights))
    cfg = stored_config(file["config"]) if "format_version" in file else given
    apply_overrides(cfg, args.opts)
    cfg.MODEL.WEIGHTS, cfg.MODEL.DEVICE, cfg.OUTPUT_DIR = weights, given.MODEL.DEVICE, given.OUTPUT_DIR
    return cfg


def trained_weights(cfg: CfgNode, args: Namespace) -> str:
    name = cfg.MODEL.WEIGHTS
    if "MODEL.WEIGHTS" not in args.opts[::2]:
        if (args.resume or not args.config_file) and RunFolder(cfg.OUTPUT_DIR).steps():
            name = cfg.OUTPUT_DIR
        elif "://" in name:  # what a config downloads is where its training starts
            name = ""
    if not name:
        raise UserError(NO_MODEL)
    return model_file(name)


def model_file(name: str) -> str:
    """A run's folder stands for its model."""
    return str(find_model(Path(name))) if name and Path(name).is_dir() else name


def given_config(args: Namespace) -> CfgNode:
    cfg = load_config(args.config_file or base_recipe(gpu=False), args.opts)
    cfg.OUTPUT_DIR = str(Path(cfg.OUTPUT_DIR).expanduser())
    return cfg


def random_seed(folder: RunFolder, resume: bool) -> int:
    """A new seed, or the one that the run being resumed drew."""
    return load_config(folder.path / "config.yaml").SEED if resume and folder.steps() else secrets.randbelow(2**31)
