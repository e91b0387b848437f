import jax
import numpy as np

from comem_jax.backbones import embedding


def test_running_ahead_changes_no_bit_and_uploads_the_heads_once(tiny, monkeypatch):
    heads = jax.tree.map(np.asarray, tiny.model.heads)
    features = np.random.default_rng(0).normal(size=(4 * 40 + 1, tiny.shape.image.width))
    chunks = np.split(features, range(4, len(features), 4))
    expected = np.concatenate([embedding.image_embeddings(heads, chunk, 4) for chunk in chunks])
    given, embed = [], embedding._embed_images

    def noting(heads, chunk):
        given.append(jax.tree.leaves(heads)[0])
        return embed(heads, chunk)

    monkeypatch.setattr(embedding, "_embed_images", noting)
    assert embedding.image_embeddings(heads, features, 4).tobytes() == expected.tobytes()
    assert all(isinstance(weights, jax.Array) and weights is given[0] for weights in given)
