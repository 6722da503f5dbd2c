"""Where the text model's vectors wait for the next run: with the stored model, and with the lists made since."""

import json

from sparkugc.features.text_vectors import ADDED
from sparkugc.models import tables
from sparkugc.output.manifest import MODEL, Manifest
from sparkugc.output.model_store import load_model
from sparkugc.output.publication import Publication
from sparkugc.output.storage import Storage
from sparkugc.pipeline.api import Community
from sparkugc.pipeline.stored_models import TextVectors


def stored_text_vectors(storage: Storage, manifest: Manifest) -> list[TextVectors]:
    """A text's vector does not depend on the date, so those of the newest model serve any run."""
    run = manifest.newest(MODEL, "9999")
    return (TextVectors.of(load_model(storage, run)) if run else []) + added_text_vectors(storage, manifest)


def added_text_vectors(storage: Storage, manifest: Manifest) -> list[TextVectors]:
    if not (run := manifest.latest().get("recommendations")) or not storage.exists(run.folder(f"{ADDED}.json")):
        return []
    probe = json.loads(storage.read(run.folder(f"{ADDED}.json")))["text_probe"]
    return [TextVectors(ADDED, storage.stored_table(run.folder(ADDED)), probe)]


def store_added_text_vectors(publication: Publication, community: Community) -> None:
    """For a run that stores no model."""
    if community.embeds_text:
        storage, run = publication.storage, publication.run
        storage.write_table(tables.by_id(community.dataset, ADDED, community.features.text_vectors), run.folder(ADDED))
        storage.write(run.folder(f"{ADDED}.json"), json.dumps({"text_probe": community.text_probe}).encode())
