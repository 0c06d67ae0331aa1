#include <pybind11/native_enum.h>
#include <pybind11/stl.h>

#include <exception>
#include <system_error>

#include "bridge/bindings.hpp"
#include "bridge/messages.hpp"
#include "bridge/relay/hub.hpp"
#include "bridge/worker/serving.hpp"
#include "ipc/platform.hpp"

namespace fastenv {
namespace {

void translate_system_error(std::exception_ptr error) {  // NOLINT(*-value-param): pybind11's type.
  try {
    std::rethrow_exception(std::move(error));
  } catch (const std::system_error& failure) {
    PyErr_SetObject(PyExc_OSError, py::make_tuple(failure.code().value(), failure.what()).ptr());
  }
}

void bind_codec(py::module_& module) {
  py::class_<Codec, std::shared_ptr<Codec>>(module, "Codec")
      .def_static("between_processes", &Codec::between_processes)
      .def_static("within_process", &Codec::within_process)
      .def("encode",
           [](Codec& codec, py::handle value) {
             Writer writer;
             codec.encode(writer, value);
             return copied_bytes(writer.bytes());
           })
      .def("decode",
           [](Codec& codec, const py::bytes& encoded) { return codec.decode(bytes_of(encoded)); })
      .def_static("size_of_first", [](const py::bytes& encoded) {
        Reader reader(bytes_of(encoded));
        return skip_value(reader).size();
      });
}

py::tuple progress_tuple(const std::atomic<Progress>& progress) {
  const Progress now = progress.load(std::memory_order_relaxed);
  return py::make_tuple(now.ticket, std::uint32_t{now.env}, static_cast<Activity>(now.activity));
}

void bind_channel(py::module_& module) {
  py::class_<Channel, Shard, std::shared_ptr<Channel>>(module, "Channel")
      .def(py::init([](bool in_worker, int file, int socket, int alarm_file) {
             Descriptor own_file = Descriptor::duplicate(file);
             return std::make_shared<Channel>(
                 in_worker ? Channel::End::kWorker : Channel::End::kMain, std::move(own_file),
                 Descriptor::duplicate(socket),
                 alarm_file < 0 ? Descriptor() : Descriptor::duplicate(alarm_file));
           }),
           py::arg(), py::arg(), py::arg(), py::arg() = -1)
      .def("hang_up", &Channel::hang_up)
      .def("broadcast_through",
           [](Channel& channel, std::shared_ptr<Channel> wake_proxy) {
             channel.broadcast_through(std::move(wake_proxy));
           })
      // For a worker's end that Python serves.
      .def("send", [](Channel& channel, const py::bytes& data) { channel.send(bytes_of(data)); })
      .def("receive",
           [](Channel& channel) -> py::object {
             return channel.messages() == 0 ? py::object(py::none())
                                            : copied_bytes(channel.receive());
           })
      .def("begin_sleep", [](Channel& channel) { return channel.begin_sleep(1); })
      .def("end_sleep", &Channel::end_sleep)
      .def("set_progress",
           [](Channel& channel, std::uint32_t ticket, std::uint32_t env_id, Activity activity) {
             channel.progress().store(Progress::of(ticket, env_id, activity));
           })
      .def("progress", [](const Channel& channel) { return progress_tuple(channel.progress()); })
      .def("running", [](const Channel& channel) { return progress_tuple(channel.running()); });
  py::class_<TurnBoard>(module, "TurnBoard")
      .def(py::init<std::shared_ptr<Stepper>, std::shared_ptr<Channel>>())
      .def("resume", &TurnBoard::resume)
      .def("pause", &TurnBoard::pause);
}

// A plain CPython method. pybind11 keeps a stack of its own calls for each thread, and aborts if
// they end out of order, as those of greenlets do.
PyObject* serve_request(PyObject* self, PyObject* request) {
  try {
    if (!PyBytes_Check(request)) {
      throw py::type_error("a request is bytes");
    }
    const auto stepper = py::handle(self).cast<std::shared_ptr<Stepper>>();
    Writer buffer;
    py::list replies;
    stepper->serve(bytes_of(py::reinterpret_borrow<py::bytes>(request)), buffer, [&](Bytes reply) {
      replies.append(copied_bytes(reply));
      return true;
    });
    return replies.release().ptr();
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

void bind_hubs(py::module_& module) {
  py::class_<NearHub>(module, "NearHub")
      .def(py::init<>())
      .def("add", &NearHub::add)
      .def("remove", &NearHub::remove)
      .def("collect", &NearHub::collect)
      .def("deliver", &NearHub::deliver);
  py::class_<FarHub>(module, "FarHub")
      .def(py::init<>())
      .def("add", &FarHub::add)
      .def("remove", &FarHub::remove)
      .def("deliver", &FarHub::deliver)
      .def("mute", &FarHub::mute)
      .def("collect", &FarHub::collect)
      .def("report_death", &FarHub::report_death)
      .def("report_owing", &FarHub::report_owing)
      .def("owes", &FarHub::owes)
      .def("is_owed", &FarHub::is_owed);
}

void bind_stepper(py::module_& module) {
  py::class_<Stepper, std::shared_ptr<Stepper>>(module, "Stepper")
      .def(py::init<py::object, std::shared_ptr<Codec>, std::uint32_t, std::uint32_t>())
      .def("set_env", &Stepper::set_env)
      .def("call_before_turns", &Stepper::call_before_turns)
      .def("assign_rows", &Stepper::assign_rows)
      .def("attach", &Stepper::attach)
      .def("last_leaves", &Stepper::last_leaves)
      .def_readwrite("is_concurrent", &Stepper::is_concurrent);
  static PyMethodDef serving{
      .ml_name = "serve", .ml_meth = serve_request, .ml_flags = METH_O, .ml_doc = nullptr};
  const py::object type = module.attr("Stepper");
  type.attr("serve") =
      owned(PyDescr_NewMethod(reinterpret_cast<PyTypeObject*>(type.ptr()), &serving));
  module.def("split_request", [](const py::bytes& request) {
    py::list parts;
    split_request(bytes_of(request), [&](std::uint32_t env_id, Writer&& part) {
      parts.append(py::make_tuple(env_id, copied_bytes(part.bytes())));
    });
    return parts;
  });
}

}  // namespace

void bind_shards(py::module_& module) {
  py::register_local_exception_translator(translate_system_error);
  py::native_enum<Activity>(module, "Activity", "enum.Enum")
      .value("IDLE", Activity::kIdle)
      .value("STEP", Activity::kStep)
      .value("RESET", Activity::kReset)
      .value("CALL", Activity::kCall)
      .finalize();

  bind_codec(module);

  py::class_<Observations, std::shared_ptr<Observations>>(module, "Observations")
      .def(py::init<const py::list&, std::size_t, int>());

  bind_stepper(module);

  const py::class_<Shard, std::shared_ptr<Shard>> shard(module, "Shard");
  py::class_<LocalShard, Shard, std::shared_ptr<LocalShard>>(module, "LocalShard")
      .def(py::init<std::shared_ptr<Stepper>>());
  bind_channel(module);
  bind_hubs(module);

  module.def("serve", &serve);
  module.def("anonymous_file", [] { return Descriptor::anonymous_file().release(); });
  module.def("die_with_parent", &platform::die_with_parent);
  module.def("end_openmp_threads", [] {
    for (const platform::OpenMpEnder end : platform::openmp_enders()) {
      end(platform::kOpenMpSoftPause);
    }
  });
  module.def("adopt_orphans", &platform::adopt_orphans);
}

}  // namespace fastenv
