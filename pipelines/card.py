"""`card`: a data card for a corpus, or for some of its episodes."""

from ..operators.corpus.reading.selection import Selection
from ..operators.errors import ConflictError, UsageError
from ..operators.exports.card import data_card
from ..operators.query.conditions import select
from ..operators.storage import Location
from .options.handing_over import CardOptions
from .reports.handing_over import CardReport
from .runtime.job import job


@job(CardOptions)
def card(options: CardOptions) -> CardReport:
    """Markdown with the sources, licences, counts, columns, edits and snapshot. It reads only the index."""
    selection = select(Selection.open(options.url, options=options.storage_options), options.where)
    corpus = selection.index.store.root
    made = data_card(selection, options.title or corpus.name, options.licence)
    written = None
    if options.output is not None:
        output = Location.parse(options.output, options.storage_options)
        if output.overlaps(corpus):
            raise UsageError(f"The output {output} overlaps the corpus {corpus}. Choose a place beside it.")
        if output.exists() and not options.overwrite:
            raise ConflictError(f"{output} exists. Nothing was written. Replace it with --overwrite, or name another.")
        output.write(made.text.encode())
        written = str(output)
    return {
        "status": "done",
        "version": selection.index.snapshot.version,
        "episodes": made.episodes,
        "steps": made.steps,
        "licences": made.licences,
        "output": written,
        "markdown": made.text,
    }
