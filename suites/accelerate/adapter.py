"""Trains with the kit's loop for Accelerate. The strategies are in strategies.py, and their options in options.py."""

import loading
import options
from strategies import strategy_named

from trainmatrix_kit import Job, Layout, Offer, Reading, Trained
from trainmatrix_kit.frameworks import accelerate_loop
from trainmatrix_kit.loaders import Loaded


def layout(job: Job) -> Layout:
    return strategy_named(job.strategy).layout(job.devices)


def offer(job: Job) -> Offer:
    return options.added_to(strategy_named(job.strategy).offer(job), job)


def train(job: Job) -> Trained:
    return accelerate_loop.train(job, strategy_named(job.strategy))


def read(job: Job) -> Reading:
    return accelerate_loop.read(job, strategy_named(job.strategy))


def loader_offer(job: Job) -> Offer:
    return loading.offer(job)


def load(job: Job) -> Loaded:
    return loading.load(job, strategy_named(job.strategy))
