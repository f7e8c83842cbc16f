fn main() -> std::process::ExitCode {
    muster::start(muster::gcs::main)
}
