-- The pages link to files of the repository. On the site, those links lead to the lessons and to the recipes' page.

local RECIPE = "^%.%./examples/recipes/([%w_]+)%.py$"
local is_recipes_page = quarto.doc.input_file:match("recipes%.md$") ~= nil
local recipes = pandoc.List()

function Link(link)
  local recipe = link.target:match(RECIPE)
  if recipe then
    recipes:insert(recipe)
    link.target = (is_recipes_page and "#" or "recipes.md#") .. recipe
  elseif link.target:match("^%.%./examples/") or link.target:match("CHANGELOG%.md$") then
    return link.content -- The Kaggle notebook and the changelog are not on the site.
  else
    link.target = link.target:gsub("^%.%./nbs/", "../")
  end
  return link
end

function Pandoc(page)
  if not is_recipes_page then
    return page
  end
  for _, recipe in ipairs(recipes) do
    local file = assert(io.open(quarto.project.directory .. "/../examples/recipes/" .. recipe .. ".py"))
    page.blocks:insert(pandoc.Header(2, recipe .. ".py", { id = recipe }))
    page.blocks:insert(pandoc.CodeBlock(file:read("a"), { class = "python" }))
    file:close()
  end
  return page
end
