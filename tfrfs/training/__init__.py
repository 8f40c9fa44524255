"""The order of a training epoch, and its split over ranks and workers. No framework is known here."""
