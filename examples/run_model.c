// Compiles models/matmul_leaky_relu.onnxtxt, and runs it on two matrices of ones.
#include <stdio.h>
#include <stdlib.h>

#include "tilefuse/c_api.h"

enum { kSide = 256 };

static void check(tilefuse_status status) {
  if (status == TILEFUSE_OK) return;
  fprintf(stderr, "%s\n", tilefuse_last_error());
  exit(1);
}

int main(void) {
  tilefuse_plan* plan = NULL;
  check(tilefuse_compile_file("models/matmul_leaky_relu.onnxtxt", NULL, &plan));
  const tilefuse_option options[] = {{"threads", "2"}, {NULL, NULL}};
  tilefuse_session* session = NULL;
  check(tilefuse_session_create(plan, options, &session));

  static float ones[kSide * kSide];
  for (int i = 0; i < kSide * kSide; ++i) ones[i] = 1;
  const int64_t shape[] = {kSide, kSide};
  const tilefuse_tensor inputs[] = {{TILEFUSE_FLOAT32, 2, shape, ones}, {TILEFUSE_FLOAT32, 2, shape, ones}};
  const tilefuse_tensor* outputs = NULL;
  size_t count = 0;
  check(tilefuse_session_run(session, inputs, 2, &outputs, &count));
  printf("y[0, 0] = %g\n", *(const float*)outputs[0].data);

  tilefuse_session_free(session);
  tilefuse_plan_free(plan);
  return 0;
}
