// Just enough JSON to hand records to Python.
#pragma once

#include <concepts>
#include <string>
#include <string_view>

namespace tightbit::binding {

class Json {
 public:
  Json(std::string_view text) : text_("\"") {
    for (const char c : text) {
      if (c == '"' || c == '\\') text_ += '\\';
      text_ += c >= ' ' && c <= '~' ? c : '?';
    }
    text_ += '"';
  }
  Json(const std::string& text) : Json(std::string_view(text)) {}
  Json(const char* text) : Json(std::string_view(text)) {}
  Json(bool flag) : text_(flag ? "true" : "false") {}
  Json(std::integral auto number) : text_(std::to_string(number)) {}

  static Json object(std::initializer_list<std::pair<const char*, Json>> fields) {
    return enclose('{', fields, '}', [](const auto& field) {
      return Json(field.first).text_ + ':' + field.second.text_;
    });
  }

  /// The array of `convert(item)`.
  template <class Items, class Convert>
  static Json array(const Items& items, const Convert& convert) {
    return enclose('[', items, ']', [&](const auto& item) { return Json(convert(item)).text_; });
  }

  [[nodiscard]] const std::string& text() const { return text_; }

 private:
  Json() = default;

  template <class Items, class Print>
  static Json enclose(char open, const Items& items, char close, const Print& print) {
    Json json;
    json.text_ += open;
    for (const auto& item : items) {
      if (json.text_.size() > 1) json.text_ += ',';
      json.text_ += print(item);
    }
    json.text_ += close;
    return json;
  }

  std::string text_;
};

}  // namespace tightbit::binding
