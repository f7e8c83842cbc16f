//! Generates the messages and a typed constant for each RPC, and for `muster.v1` also tonic's clients and the JSON
//! forms. `protox` parses, so no `protoc` is needed.

use std::error::Error;
use std::fmt::Write;
use std::path::PathBuf;
use std::{env, fs};

use heck::{ToShoutySnakeCase, ToSnakeCase};
use prost::Message;
use prost_build::{Config, Service, ServiceGenerator};
use protox::prost_reflect::prost_types::FileDescriptorSet;
use protox::prost_reflect::{DescriptorPool, EnumDescriptor, FieldDescriptor, Kind};

const API: &str = "muster.v1";

fn main() -> Result<(), Box<dyn Error>> {
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let api = compile(&["muster/v1"])?;
    fs::write(out.join("muster.v1.bin"), api.encode_to_vec())?;
    let api = DescriptorPool::from_file_descriptor_set(api)?;
    fs::write(out.join("words.rs"), String::from_iter(api.all_enums().map(implement_word)))?;

    let clients = tonic_prost_build::configure().build_server(false).build_transport(false).service_generator();
    let mut config = Config::new();
    config.bytes(["."]).btree_map(["."]).service_generator(Box::new(Services { clients }));
    derive_json(&api, &mut config);
    config.compile_fds(compile(&["muster/v1", "muster/store", "muster/heads", "ray"])?)?;
    Ok(())
}

fn compile(folders: &[&str]) -> Result<FileDescriptorSet, Box<dyn Error>> {
    let mut files = Vec::new();
    for folder in folders {
        println!("cargo::rerun-if-changed={folder}");
        for entry in fs::read_dir(folder)? {
            files.push(entry?.path());
        }
    }
    files.sort();
    Ok(protox::compile(files, ["."])?)
}

/// prost matches a path without a leading dot as a suffix, so these attributes do not spread to what is nested.
fn derive_json(api: &DescriptorPool, config: &mut Config) {
    for message in api.all_messages().filter(|message| !message.is_map_entry()) {
        config.message_attribute(message.full_name(), "#[derive(serde::Serialize)]");
        for oneof in message.oneofs().filter(|oneof| !oneof.is_synthetic()) {
            config
                .enum_attribute(oneof.full_name(), "#[derive(serde::Serialize)] #[serde(rename_all = \"snake_case\")]");
            config.field_attribute(oneof.full_name(), "#[serde(flatten)]");
        }
        for field in message.fields() {
            let Some(form) = json_form(&field) else { continue };
            let path = match field.containing_oneof() {
                Some(oneof) if !oneof.is_synthetic() => format!("{}.{}", oneof.full_name(), field.name()),
                _ => field.full_name().to_owned(),
            };
            config.field_attribute(path, format!("#[serde({form})]"));
        }
    }
}

/// Where it differs from serde's default. The functions are in `json.rs`.
fn json_form(field: &FieldDescriptor) -> Option<String> {
    let function = match field.kind() {
        // Variables may be secrets.
        _ if field.name() == "env" => return Some("skip".into()),
        // These are only ever sent.
        _ if ["muster.v1.Array.lines", "muster.v1.RunSpec.tools"].contains(&field.full_name()) => {
            return Some("skip".into());
        }
        Kind::Enum(kind) => format!("word::<{}, _, _>", rust_path(&kind)),
        Kind::Bytes => "text".into(),
        Kind::Message(entry) if field.is_map() && entry.map_entry_value_field().kind() == Kind::Double => {
            "quantities".into()
        }
        _ => return None,
    };
    Some(format!("serialize_with = \"crate::json::{function}\""))
}

fn implement_word(kind: EnumDescriptor) -> String {
    let (path, prefix) = (rust_path(&kind), kind.name().to_shouty_snake_case());
    format!("impl Word for {path} {{ fn word(self) -> String {{ word_of(self.as_str_name(), \"{prefix}_\") }} }}\n")
}

fn rust_path(kind: &EnumDescriptor) -> String {
    let parents = std::iter::successors(kind.parent_message(), |message| message.parent_message());
    let path =
        parents.fold(kind.name().to_owned(), |path, parent| format!("{}::{path}", parent.name().to_snake_case()));
    format!("crate::v1::{path}")
}

/// For the service `Kv`, writes `pub mod kv { pub const GET: Method<GetRequest, GetReply> = … }` and `kv_client`.
struct Services {
    clients: Box<dyn ServiceGenerator>,
}

impl ServiceGenerator for Services {
    fn generate(&mut self, service: Service, code: &mut String) {
        let _ = writeln!(code, "pub mod {} {{", service.name.to_snake_case());
        for method in &service.methods {
            method.comments.append_with_indent(1, code);
            let _ = writeln!(
                code,
                "pub const {}: crate::Method<super::{}, super::{}> = crate::Method::at(\"/{}.{}/{}\");",
                method.name.to_uppercase(),
                method.input_type,
                method.output_type,
                service.package,
                service.proto_name,
                method.proto_name,
            );
        }
        code.push_str("}\n");
        if service.package == API {
            self.clients.generate(service, code);
        }
    }

    fn finalize(&mut self, code: &mut String) {
        self.clients.finalize(code);
    }
}
