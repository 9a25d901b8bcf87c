#include "tilefuse/session.h"

#include "api/c/calls.h"

using namespace tilefuse;
using namespace tilefuse::api;

struct tilefuse_session {
  Session session;
  std::vector<Tensor> outputs;
  std::vector<tilefuse_tensor> output_views;
};

tilefuse_status tilefuse_session_create(const tilefuse_plan* plan, const tilefuse_option* options,
                                        tilefuse_session** session) {
  return status_of([&] {
    SessionOptions running;
    read_options(options,
                 {{"seed", [&](std::string_view text) { running.seed = parse_number<uint64_t>(text); }},
                  {"threads", number_into(running.threads)}});
    not_null(session, "the result");
    *session = new tilefuse_session{Session(plan_of(plan), running)};
  });
}

tilefuse_status tilefuse_session_run(tilefuse_session* session, const tilefuse_tensor* inputs,
                                     size_t input_count, const tilefuse_tensor** outputs,
                                     size_t* output_count) {
  return status_of([&] {
    const ArrayResult result(outputs, output_count);
    not_null(session, "the session");
    session->outputs = session->session.run(borrow(inputs, input_count, "input"));
    session->output_views.clear();
    for (const Tensor& output : session->outputs) {
      session->output_views.push_back({std::to_underlying(output.type()), output.shape().size(),
                                       output.shape().data(), output.bytes().data()});
    }
    result.set(session->output_views);
  });
}

tilefuse_status tilefuse_session_run_into(tilefuse_session* session, const tilefuse_tensor* inputs,
                                          size_t input_count, const tilefuse_tensor* outputs,
                                          size_t output_count) {
  return status_of([&] {
    not_null(session, "the session")
        ->session.run(borrow(inputs, input_count, "input"), borrow(outputs, output_count, "output"));
  });
}

void tilefuse_session_free(tilefuse_session* session) { delete session; }
