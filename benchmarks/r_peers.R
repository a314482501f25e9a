# Answers each line "test rows columns draws" with the seconds that one call takes.
# Timing here leaves out R's start-up; system.time() would round to milliseconds.
set.seed(0)
requests <- file("stdin", "r")
while (length(words <- scan(requests, "", nlines = 1, quiet = TRUE))) {
  size <- as.integer(words[-1])
  block <- function(columns = size[2]) matrix(rnorm(size[1] * columns), size[1])
  x <- block()
  y <- block()
  z <- block()
  loadNamespace(if (words[1] == "adonis2") "vegan" else "energy")
  if (words[1] == "adonis2") {
    distances <- dist(x)
    model <- data.frame(block(2), groups = factor(seq_len(size[1]) %% 2))
  }
  start <- Sys.time()
  switch(words[1],
    dcov.test = stopifnot(length(energy::dcov.test(x, y, R = size[3])$replicates) == size[3]),
    pdcov.test = energy::pdcov.test(x, y, z, R = size[3]),
    adonis2 = vegan::adonis2(
      distances ~ X1 + X2 + groups, model, permutations = size[3], by = "terms"
    ),
    stop("no such test")
  )
  cat(as.numeric(Sys.time() - start, units = "secs"), "\n")
  flush(stdout())
}
