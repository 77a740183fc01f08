"""Embed a camera's frames with a pretrained ResNet-18, and find the most similar episodes in SQL.

pip install timm
python examples/similar_episodes.py my-corpus observation/image
"""

import argparse

import timm
import torch

import rollmill

MODEL = "timm/resnet18.a1_in1k"  # 47 MB, from the Hugging Face hub.

# An episode is the mean of its frames. Taking off the corpus's mean removes what all have in common, such as the room.
MOST_SIMILAR = """
WITH cells AS (
    SELECT episode, generate_subscripts(embedding, 1) AS place, unnest(embedding) AS value
    FROM steps WHERE embedding IS NOT NULL
), means AS (
    SELECT episode, place, avg(value) - avg(avg(value)) OVER (PARTITION BY place) AS value
    FROM cells GROUP BY episode, place
), vectors AS (
    SELECT episode, list(value ORDER BY place) AS vector FROM means GROUP BY episode
)
SELECT a.episode AS one, b.episode AS other, list_cosine_similarity(a.vector, b.vector) AS similarity
FROM vectors a JOIN vectors b ON a.episode < b.episode
ORDER BY similarity DESC LIMIT 5
"""


class Embedder:
    """Made once on each worker, and then called with blocks of frames."""

    def __init__(self, camera):
        self.camera = camera
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.model = timm.create_model(f"hf-hub:{MODEL}", pretrained=True, num_classes=0).to(self.device).eval()
        settings = self.model.pretrained_cfg
        self.size = settings["input_size"][1:]
        self.mean, self.std = (
            torch.tensor(settings[key], device=self.device)[:, None, None] for key in ("mean", "std")
        )

    @torch.inference_mode()
    def __call__(self, block):
        frames = torch.tensor(block[self.camera], device=self.device).permute(0, 3, 1, 2) / 255
        frames = torch.nn.functional.interpolate(frames, self.size, mode="bilinear", antialias=True)
        return {"embedding": self.model((frames - self.mean) / self.std).cpu().numpy()}


def main(url, camera, workers, gpus_per_worker):
    report = rollmill.annotate(
        url,
        Embedder,
        name="embedding",
        version=f"{MODEL} on {camera}",
        reads=[camera],
        function_kwargs={"camera": camera},
        block_steps=32,
        workers=workers,
        gpus_per_worker=gpus_per_worker,
    )
    print(f"embedded {report['annotated']} episodes, and {report['already_done']} were done before")
    for pair in rollmill.open(url).sql(MOST_SIMILAR).to_pylist():
        print(f"{pair['similarity']:.3f}  {pair['one']}  {pair['other']}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpus", help="a folder or URL")
    parser.add_argument("camera", help="a column of colour pictures")
    parser.add_argument("--workers", type=int, help="Ray workers; 0 runs in this process")
    parser.add_argument("--gpus-per-worker", type=float, default=0, help="such as 0.25")
    options = parser.parse_args()
    main(options.corpus, options.camera, options.workers, options.gpus_per_worker)
