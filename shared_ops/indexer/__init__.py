"""The indexer of sparse MLA: it scores a request's cached keys and picks the rows to attend to."""
