"""GLM-5.3-Flash: sparse MLA over pooled index keys, linear attention and four residual streams."""
