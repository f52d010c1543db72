// Streams the reply to a request. Build it with: cc stream.c $(pkg-config --cflags --libs lockstep)
#include <lockstep/lockstep.h>
#include <stdio.h>

int main(int argc, char** argv) {
  if (argc != 3) {
    fputs("usage: stream MODEL '{\"prompt\": \"Once upon a time\"}'\n", stderr);
    return 2;
  }
  lockstep_llm* llm = NULL;
  lockstep_job* job = NULL;
  const lockstep_output* piece = NULL;
  lockstep_status status = lockstep_open(argv[1], "{\"max_sequences\": 1}", &llm);
  if (status == LOCKSTEP_OK) status = lockstep_submit(llm, argv[2], &job);
  while (status == LOCKSTEP_OK && (status = lockstep_next(job, -1, &piece)) == LOCKSTEP_OK) {
    fwrite(piece->text.data, 1, piece->text.size, stdout);
    fflush(stdout);
  }
  if (status < 0) fprintf(stderr, "error: %s\n", lockstep_last_error());
  lockstep_job_free(job);
  lockstep_close(llm);
  return status < 0;
}
